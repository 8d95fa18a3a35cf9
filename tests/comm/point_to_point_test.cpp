#include <ATen/ATen.h>
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "tests/comm/tensor_cases.h"
#include "tests/support/ranks.h"

namespace lockstep::testing {
namespace {

class SendAndRecv : public ::testing::Test {
 protected:
  void SetUp() override { LOCKSTEP_NEEDS_RANKS(> 1); }

  const int next = (rank() + 1) % ranks();
  const int previous = (rank() + ranks() - 1) % ranks();
};

RC_GTEST_PROP(Transfers, CarryAnyTensorBetweenAnyTwoRanks, ()) {
  const auto c = TensorCase::draw(/*overwritten=*/true);
  const int to = draw(0, ranks() - 1);
  const bool sender_waits = draw(0, 1) == 1;
  const bool receiver_waits = draw(0, 1) == 1;
  const at::Tensor tensor = c.arrange(c.values(rank()));
  if (rank() == c.root && to != c.root)
    sender_waits ? world().send(tensor, to) : world().send_async(tensor, to).wait();
  if (rank() == to && to != c.root)
    receiver_waits ? world().recv(tensor, c.root) : world().recv_async(tensor, c.root).wait();
  LOCKSTEP_PROPERTY(c.equals(tensor, c.values(rank() == to ? c.root : rank())));
}

TEST_F(SendAndRecv, ARingKeepsItsOrderBesideCollectives) {
  const auto values = [](int from, int round) {
    return at::arange(400'000).add(10 * from + round);
  };
  std::vector<at::Tensor> received;
  std::vector<Pending> receives;
  for (int round = 0; round < 3; ++round) {
    received.push_back(at::zeros_like(values(0, 0)).to(device()));
    receives.push_back(world().recv_async(received.back(), previous));
  }
  for (int round = 0; round < 3; ++round) {
    world().send(values(rank(), round).to(device()), next);
    world().all_reduce(at::ones({1}, device()));
  }
  for (int round = 0; round < 3; ++round) {
    receives[round].wait();
    EXPECT_TRUE(same(received[round], values(previous, round)));
  }
}

TEST_F(SendAndRecv, DoNotWaitForAnEarlierCollective) {
  const at::Tensor sum = at::ones({1}, device());
  const at::Tensor message = at::full({1}, 1.0 * rank(), device());
  if (rank() == 1) world().recv(message, 0);
  Pending pending = world().all_reduce_async(sum);
  if (rank() == 0) world().send(message, 1);
  pending.wait();
  EXPECT_EQ(message.item<float>(), rank() == 1 ? 0 : rank());
  EXPECT_EQ(sum.item<float>(), ranks());
}

TEST_F(SendAndRecv, AWrongShapeIsNamedOnBothSides) {
  if (rank() > 1) return;
  const at::Tensor tensor = at::full({2 + rank()}, 1.0 + rank(), device());
  const auto transfer = [&](const at::Tensor& own) {
    rank() == 0 ? world().send(own, 1) : world().recv(own, 0);
  };
  EXPECT_THAT(error_of<MismatchError>([&] { transfer(tensor); }),
              AllOf(HasSubstr("rank 0: send to rank 1 of float32[2] at point_to_point_test.cpp"),
                    HasSubstr("rank 1: recv from rank 0 of float32[3]")));
  transfer(tensor.slice(0, 0, 2));
  EXPECT_EQ(tensor.sum().item<float>(), 2 + 2 * rank());
}

TEST_F(SendAndRecv, APeerOutsideTheGroupIsRefused) {
  for (const int peer : {-1, rank(), ranks()})
    EXPECT_THAT(error_of([&] { world().send(at::ones({1}), peer); }),
                HasSubstr("expected another rank"));
}

}  // namespace
}  // namespace lockstep::testing
