#include "python/src/c10d/operation.h"

#include <fmt/format.h>

#include "python/src/interpreter.h"

namespace lockstep::python {

at::Device device_of(const Tensors& tensors) {
  const auto on_gpu = std::ranges::find_if(tensors, &at::Tensor::is_cuda);
  return on_gpu != tensors.end() ? on_gpu->device() : at::kCPU;
}

std::exception_ptr failure_of(const std::function<void()>& work) {
  try {
    work();
  } catch (...) {
    return std::current_exception();
  }
  return nullptr;
}

Operation::Operation(int rank, Kind kind, CallSite site, const Tensors& inputs, Tensors outputs)
    : Work(rank, kind.type, kind.title, inputs),
      name_(kind.name()),
      site_(std::move(site)),
      outputs_(std::move(outputs)),
      device_(device_of(outputs_).is_cpu() ? device_of(inputs) : device_of(outputs_)) {
  std::vector<at::Device> devices;
  for (const at::Tensor& output : outputs_) {
    if (output.is_cuda()) devices.push_back(output.device());
  }
  future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
  // As the first callback, so that the future is complete after a wait, and other callbacks may
  // wait.
  future_->addCallback(
      [this](const c10::ivalue::Future& future) {
        const std::exception_ptr error = future.exception_ptr();
        finish(error);
        end_.finish([&] {
          if (error) std::rethrow_exception(error);
          return detail::Work::Result{.end = detail::mark_stream(device_)};
        });
      },
      /*uses_future=*/false);
}

OperationPtr Operation::all_of(int rank, CallSite site, const std::vector<OperationPtr>& parts) {
  Tensors outputs;
  for (const OperationPtr& part : parts)
    outputs.insert(outputs.end(), part->outputs_.begin(), part->outputs_.end());
  auto whole =
      c10::make_intrusive<Operation>(rank, Kind{c10d::OpType::COALESCED, "lockstep:coalesced"},
                                     std::move(site), Tensors(), outputs);
  whole->on_wait = [parts](std::chrono::milliseconds timeout) {
    for (const OperationPtr& part : parts) {
      if (part->on_wait) part->on_wait(timeout);
    }
  };
  const auto end_one = [whole, parts,
                        left = std::make_shared<std::atomic<std::size_t>>(parts.size() + 1)] {
    if (--*left > 0) return;
    whole->complete(failure_of([&] {
      for (const OperationPtr& part : parts) part->end_.wait();
    }));
  };
  for (const OperationPtr& part : parts)
    part->future_->addCallback([end_one](c10::ivalue::Future& /*future*/) { end_one(); });
  end_one();
  return whole;
}

void Operation::complete(const std::exception_ptr& error) {
  error ? future_->setError(error) : future_->markCompleted(outputs_);
}

bool Operation::wait(std::chrono::milliseconds timeout) {
  const GilReleased no_gil;
  if (on_wait) on_wait(timeout);
  if (timeout <= kNoTimeout) timeout = default_timeout;
  if (timeout > kNoTimeout) end_.wait_on_host(timeout);
  if (timeout > kNoTimeout && !end_.has_ended_on_host()) {
    detail::throw_error<CommunicationError>(
        {Error::Kind::timeout,
         {detail::process_rank},
         detail::CollectiveCall{name_, site_}.describe(),
         fmt::format("waited {:g} s for it to end. Check that the other ranks make their calls, or "
                     "allow more time with a longer timeout.",
                     detail::seconds_in(timeout))});
  }
  end_.wait();
  if (task.loan) task.loan->end();
  // The task owns the tensors for a moment longer. The future's callbacks could keep it for long.
  if (!has_lent_future_) task.wait_on_host();
  return true;
}

}  // namespace lockstep::python
