// A training step of ResNet-50 with synchronised batch norm, for the GPU kit. peer_resnet.py is the
// same in PyTorch's DDP:  resnet ROWS SIDE STEPS

#include <chrono>
#include <cstdio>

#include <fmt/format.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include <lockstep/data_parallel.h>
#include <lockstep/sharded_optimizer.h>
#include <lockstep/synchronize_batch_norm.h>
#include <lockstep/world.h>

namespace {

namespace nn = torch::nn;

struct ConvNorm : nn::Module {
  ConvNorm(std::int64_t in, std::int64_t out, std::int64_t kernel, std::int64_t stride = 1)
      : conv(register_module("conv", nn::Conv2d(nn::Conv2dOptions(in, out, kernel)
                                                    .stride(stride)
                                                    .padding(kernel / 2)
                                                    .bias(false)))),
        norm(register_module("norm", nn::BatchNorm2d(out))) {}

  at::Tensor forward(const at::Tensor& x) { return norm(conv(x)); }

  nn::Conv2d conv;
  nn::BatchNorm2d norm;
};

struct Bottleneck : nn::Module {
  Bottleneck(std::int64_t in, std::int64_t width, std::int64_t stride)
      : reduce(register_module("reduce", std::make_shared<ConvNorm>(in, width, 1))),
        middle(register_module("middle", std::make_shared<ConvNorm>(width, width, 3, stride))),
        expand(register_module("expand", std::make_shared<ConvNorm>(width, 4 * width, 1))) {
    if (in != 4 * width)
      shortcut = register_module("shortcut", std::make_shared<ConvNorm>(in, 4 * width, 1, stride));
  }

  at::Tensor forward(const at::Tensor& x) {
    const at::Tensor y = expand->forward(middle->forward(reduce->forward(x).relu_()).relu_());
    return y.add_(shortcut ? shortcut->forward(x) : x).relu_();
  }

  std::shared_ptr<ConvNorm> reduce, middle, expand, shortcut;
};

struct ResNet50 : nn::Module {
  ResNet50() {
    std::int64_t channels = 64;
    for (const auto& [width, depth] : {std::pair{64, 3}, {128, 4}, {256, 6}, {512, 3}}) {
      for (int i = 0; i < depth; ++i) {
        blocks->push_back(Bottleneck(channels, width, i == 0 && width > 64 ? 2 : 1));
        channels = 4 * width;
      }
    }
  }

  at::Tensor forward(const at::Tensor& images) {
    const at::Tensor x = at::max_pool2d(stem->forward(images).relu_(), 3, 2, 1);
    return head(blocks->forward(x).mean({2, 3}));
  }

  std::shared_ptr<ConvNorm> stem = register_module("stem", std::make_shared<ConvNorm>(3, 64, 7, 2));
  nn::Sequential blocks = register_module("blocks", nn::Sequential());
  nn::Linear head = register_module("head", nn::Linear(2048, 1000));
};

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return std::fputs("usage: resnet ROWS SIDE STEPS\n", stderr), 2;
  const std::int64_t rows = std::stol(argv[1]);
  const std::int64_t side = std::stol(argv[2]);
  const std::int64_t steps = std::stol(argv[3]);

  const lockstep::World world;
  at::manual_seed(0);
  ResNet50 model;
  model.to(world.device());
  lockstep::synchronize_batch_norm(model, world);
  lockstep::DataParallel parallel(model, world);
  lockstep::ShardedOptimizer optimizer(parallel, model.parameters(),
                                       torch::optim::SGDOptions(1e-5).momentum(0.9));
  at::manual_seed(world.rank());
  const at::Tensor images = at::randn({rows, 3, side, side}).to(world.device());
  const at::Tensor labels = at::randint(1000, {rows}, at::kLong).to(world.device());

  // Returns the last loss, which waits for the GPU.
  const auto train = [&](std::int64_t count) {
    at::Tensor loss;
    for (std::int64_t step = 0; step < count; ++step) {
      optimizer.zero_grad();
      loss = at::cross_entropy_loss(model.forward(images), labels);
      parallel.backward(loss, static_cast<double>(rows));
      optimizer.step();
    }
    return loss.item<double>();
  };
  const double second_loss = train(2);
  train(steps / 4 + 1);
  const auto start = std::chrono::steady_clock::now();
  train(steps);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  if (world.rank() == 0)
    fmt::print("resnet {} {}\n", elapsed.count() / static_cast<double>(steps), second_loss);
}
