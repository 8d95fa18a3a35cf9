#include "python/src/bindings.h"

PYBIND11_MODULE(_core, module) {
  using namespace lockstep::python;
  bind_runtime(module);
  bind_collectives(module);
  bind_world(module);
  bind_backend(module);
  bind_training(module);
  bind_split_loss(module);
  bind_optimizers(module);
  bind_checkpoints(module);
  bind_weights(module);
  bind_batch_norm(module);
  bind_gather(module);
  bind_results(module);
  bind_metrics(module);
  bind_evaluation(module);
}
