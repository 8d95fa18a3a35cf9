// Jobs under PyTorch's own launcher, which the mock's environment has.

#include <gmock/gmock.h>

#include "tests/support/process.h"

namespace lockstep::testing {
namespace {

TEST(Torchrun, StartsAJobAndStartsItAgainAfterAFault) {
  const ScratchFolder folder;
  const std::string rank = folder.write(
      "rank", R"(if [ $TORCHELASTIC_RESTART_COUNT = 0 ]; then exec faulty skips-a-call; fi
exec train_classifier --steps 5 --dtype float64 --json)");
  const Outcome outcome =
      run("torchrun --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 "
          "--nproc-per-node 2 --max-restarts 1 --no-python sh '" +
              rank + "'",
          300);
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(occurrences(outcome.err, "ranks made different calls"), 1);
  const Outcome alone =
      run("CUDA_VISIBLE_DEVICES= train_classifier --steps 5 --dtype float64 --json");
  EXPECT_NEAR(outcome.json().at("weights_l2"), alone.json().at("weights_l2"), 1e-9);
  EXPECT_THAT(outcome.mock, ::testing::HasSubstr("nccl_calls="));
}

}  // namespace
}  // namespace lockstep::testing
