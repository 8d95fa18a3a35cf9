// Collectives that autograd sees, against one process, beside batch norm and gradient buckets.

#include <numeric>

#include <rapidcheck/gtest.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

#include <lockstep/data_parallel.h>
#include <lockstep/differentiable.h>
#include <lockstep/synchronize_batch_norm.h>

#include "tests/support/training.h"

namespace lockstep::testing {
namespace {

namespace nn = torch::nn;

nn::Sequential make_encoder(at::Device place) {
  at::manual_seed(3);
  nn::Sequential model(nn::Linear(3, 5), nn::BatchNorm1d(5), nn::Tanh(), nn::Linear(5, 4));
  for (const at::Tensor& each : model->parameters()) each.set_data(each.to(at::kDouble));
  for (const at::Tensor& each : model->buffers())
    each.set_data(each.to(each.is_floating_point() ? at::kDouble : at::kLong));
  model->to(place);
  return model;
}

/// Row i of `queries` belongs to row `first + i` of `keys`.
at::Tensor info_nce(const at::Tensor& queries, const at::Tensor& keys, std::int64_t first) {
  return -queries.sin().mm(keys.t()).log_softmax(1).diagonal(first).mean();
}

RC_GTEST_PROP(Differentiable, AContrastiveLossTrainsAsInOneProcess, ()) {
  // Some new groups, so that a rank is idle in its very first call.
  const Group group = draw(0, 19) == 0 ? world().split(0) : Group(world());
  nn::Sequential model = make_encoder(device());
  nn::Sequential reference = make_encoder(at::kCPU);
  const bool has_norm = draw(0, 1) == 1;
  if (has_norm) synchronize_batch_norm(*model, group);
  model->train(has_norm);
  reference->train(has_norm);
  DataParallel parallel(*model, group, {.bucket_bytes = draw(0, 1) == 1 ? 1 : 1 << 20});
  for (int step = 0; step < 2; ++step) {
    model->zero_grad();
    reference->zero_grad();
    const int passes = draw(1, 2);
    at::Tensor summed = at::zeros({}, at::kDouble);
    double total = 0;
    bool has_ended = false;
    for (int pass = 0; pass < passes; ++pass) {
      std::vector<std::int64_t> rows(ranks());
      for (std::int64_t& count : rows) count = 2 * draw(0, 2);  // LibTorch's layer refuses one row.
      rows[draw(0, ranks() - 1)] += 2;
      // A rank that has no rows for a pass before its last makes the calls with none.
      const at::Tensor batch = at::randn({std::reduce(rows.begin(), rows.end()), 3}, at::kDouble);
      const at::Tensor all = reference->forward(batch);
      summed = summed + info_nce(all, all, 0) * batch.size(0);
      total += static_cast<double>(batch.size(0));

      const bool is_last_pass = pass + 1 == passes;
      if (is_last_pass && rows[rank()] == 0) continue;
      const at::Tensor own = model->forward(batch.split_with_sizes(rows)[rank()].to(device()));
      const at::Tensor loss =
          info_nce(own, at::cat(differentiable::all_gather_ragged(own, group, "keys")),
                   std::reduce(rows.begin(), rows.begin() + rank()));
      const auto weight = static_cast<double>(rows[rank()]);
      is_last_pass ? void(parallel.backward(loss, weight)) : parallel.accumulate(loss, weight);
      has_ended = is_last_pass;
    }
    if (!has_ended) parallel.idle();
    (summed / total).backward();
    LOCKSTEP_PROPERTY(same_gradients(model->parameters(), reference->parameters(), 1e-9));
  }
}

TEST(Differentiable, ALossOverAllRanksValues) {
  LOCKSTEP_NEEDS_RANKS(== 2);
  const Group group = world().split(0);
  const at::Tensor w = parameter(1);
  DataParallel parallel({w}, group);
  const at::Tensor z = w * (rank() + 1);
  parallel.backward((z * differentiable::all_gather(z, group)).mean(), 1);
  EXPECT_TRUE(has_gradient(w, 4.5));
}

TEST(Differentiable, ReductionsLeaveOutAnIdleRank) {
  const Group group = world().split(0);
  for (const int callers : {ranks(), std::max(ranks() - 1, 1)}) {
    for (const Reduce op : {Reduce::sum, Reduce::mean}) {
      const auto parts_of = [](const at::Tensor& w, int caller) {
        return (at::arange(ranks() * 2, w.options().requires_grad(false)) * w + caller)
            .sin()
            .view({-1, 2});
      };
      const at::Tensor alone = at::ones({}, at::kDouble).requires_grad_();
      at::Tensor reduced = parts_of(alone, 0);
      for (int caller = 1; caller < callers; ++caller) reduced = reduced + parts_of(alone, caller);
      if (op == Reduce::mean) reduced = reduced / callers;
      (reduced.cos().sum() + reduced.slice(0, 0, callers).square().sum() / callers).backward();

      const at::Tensor w = parameter(1);
      DataParallel parallel({w}, group);
      if (rank() < callers) {
        const at::Tensor whole = differentiable::all_reduce(parts_of(w, rank()), group, op);
        const at::Tensor part = differentiable::reduce_scatter(parts_of(w, rank()), group, op);
        EXPECT_TRUE(same(whole, reduced, 1e-12));
        parallel.backward(whole.cos().sum() + part.square().sum(), 1);
      } else {
        parallel.idle();
      }
      EXPECT_TRUE(has_gradient(w, alone.grad().item<double>()));
    }
  }
}

TEST(Differentiable, ARankWithAConstantStillSendsItsGradient) {
  const Group group = world().split(0);
  const at::Tensor w = parameter(1);
  const at::Tensor own = rank() == 0 ? w * 2 : at::ones({}, doubles());
  differentiable::all_gather(own, group).sum().backward();
  if (rank() == 0) {
    EXPECT_TRUE(has_gradient(w, 2.0 * ranks()));
  }
}

TEST(Differentiable, WhatHasNoAnswerIsNamedOnEveryRank) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  const Group group = world().split(0);
  const at::Tensor w = parameter(1);
  DataParallel parallel({w}, group);
  EXPECT_THAT(error_of([&] {
                is_last() ? parallel.idle()
                          : parallel.backward(differentiable::all_gather(w * 1, group).sum(), 1);
              }),
              AllOf(HasSubstr(last_rank()), HasSubstr("is idle"), HasSubstr("all_gather_ragged")));
  EXPECT_THAT(error_of([&] {
                const at::Tensor sum = differentiable::all_reduce(w * 1, group);
                parallel.backward(is_last() ? w * 1 : sum, 1);
              }),
              AllOf(HasSubstr(last_rank()), HasSubstr("does not depend on the result")));
  EXPECT_THAT(error_of([&] { std::ignore = differentiable::all_reduce(w, group, Reduce::max); }),
              HasSubstr("a sum or a mean"));
  parallel.backward(differentiable::all_reduce(w * 1, group), 1);
  EXPECT_TRUE(has_gradient(w, ranks()));
}

}  // namespace
}  // namespace lockstep::testing
