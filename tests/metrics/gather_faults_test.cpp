// A gather that cannot be done throws on every rank, and says where the fault is.

#include <map>

#include <lockstep/gather.h>

#include "tests/metrics/support.h"

namespace lockstep::testing {
namespace {

struct Record {
  at::Tensor scores;
  at::Tensor boxes;
  LOCKSTEP_FIELDS(scores, boxes)
};

Record record() {
  return {floats({1}), floats({1, 2, 3, 4}).view({1, 4})};
}

template <class T>
std::string error_of_concatenating(const T& value, const GatherOptions& options = {}) {
  return error_of([&] { std::ignore = gather_concatenated(world(), value, options); });
}

class GatherFault : public UsableAfterwards {};

class GatherMismatch : public UsableAfterwards {
  void SetUp() override { LOCKSTEP_NEEDS_RANKS(> 1); }
};

TEST_F(GatherFault, InARecordHasItsPath) {
  std::vector records(5, record());
  if (is_last()) records[3].boxes = records[3].boxes.to(at::kLong);
  EXPECT_THAT(error_of_concatenating(records),
              AllOf(HasSubstr("gather_concatenated"),
                    HasSubstr("value[3].boxes is int64[1, 4] on " + last_rank()),
                    HasSubstr("float32[1, 4]")));
  if (is_last()) records[3].boxes = at::ones({1, 4}).to_sparse();
  EXPECT_THAT(error_of_concatenating(records),
              AllOf(HasSubstr(last_rank()), HasSubstr("value[3].boxes: expected a dense tensor")));
}

TEST_F(GatherFault, OfARecordThatLacksAKeyReachesRanksThatGetNoResult) {
  std::vector<std::map<std::string, int>> records(4, {{"boxes", 1}, {"labels", 2}});
  if (is_last()) records[3].erase("boxes");
  EXPECT_THAT(error_of_concatenating(records, {.root = 0}),
              HasSubstr("value[3].boxes is missing on " + last_rank()));
}

TEST_F(GatherFault, OfRowsThatDoNotMatchTheIds) {
  const std::vector<std::int64_t> ids(is_last() ? 2 : 1, rank());
  EXPECT_THAT(error_of([&] { std::ignore = gather_by_id(world(), ids, record()); }),
              HasSubstr("value.scores to have a row or an item for each of the 2 ids of " +
                        last_rank() + ", got 1"));
  EXPECT_THAT(error_of([&] { std::ignore = gather_by_id(world(), floats({1}), record()); }),
              HasSubstr("1-D integer tensor, got float32[1]"));
}

TEST_F(GatherFault, OfTheRoot) {
  EXPECT_THAT(error_of_concatenating(record(), {.root = ranks()}),
              HasSubstr("expected a root from 0"));
}

TEST_F(GatherFault, OfSizeComesBeforeAnyAllocation) {
  const at::Tensor terabyte = floats({0}).expand({1LL << 38});
  EXPECT_THAT(error_of_concatenating(terabyte),
              HasSubstr(std::to_string(ranks()) + ".0 TiB, over the limit of 4.0 GiB"));
  EXPECT_THAT(error_of_concatenating(record(), {.max_bytes = is_last() ? 10 : 1 << 20}),
              AllOf(HasSubstr(last_rank()), HasSubstr("over the limit of 10 bytes")));
}

TEST_F(GatherMismatch, OfKeysNamesTheKey) {
  std::map<std::string, double> scores{{"loss", 1}, {"acc", 10}};
  if (is_last()) scores.erase("acc");
  const auto names_it = HasSubstr("value.acc is missing on " + last_rank());
  EXPECT_THAT(error_of([&] { std::ignore = gather_by_rank(world(), scores); }), names_it);
  EXPECT_THAT(error_of_concatenating(scores), names_it);
}

TEST_F(GatherMismatch, OfLaterDimensionsIsNotPaddedUnasked) {
  Record own = record();
  if (is_last()) own.boxes = own.boxes.view({2, 2});
  EXPECT_THAT(error_of_concatenating(std::pair(1, own)),
              AllOf(HasSubstr("value[1].boxes is float32[2, 2] on " + last_rank()),
                    HasSubstr("pad_value")));
  if (is_last()) own.boxes = own.boxes.view({4});
  EXPECT_THAT(error_of_concatenating(own, {.pad_value = 0}), HasSubstr("number of dimensions"));
}

TEST_F(GatherMismatch, OfAPadValueWithItsDtype) {
  const std::vector<std::pair<at::ScalarType, at::Scalar>> cases{
      {at::kByte, -1},  {at::kByte, 256}, {at::kBool, 2},      {at::kLong, 0.5},
      {at::kLong, NAN}, {at::kHalf, 1e9}, {at::kBFloat16, 257}};
  for (const auto& [dtype, pad] : cases) {
    EXPECT_THAT(error_of_concatenating(at::ones({1, rank() + 1}, dtype), {.pad_value = pad}),
                HasSubstr("cannot hold the pad_value"))
        << dtype << " and " << pad;
  }
  const at::Tensor padded =
      gather_concatenated(world(), at::ones({1, rank() + 1}, at::kHalf), {.pad_value = -INFINITY});
  EXPECT_EQ(padded[0][1].item<float>(), -INFINITY);
}

TEST_F(GatherMismatch, OfShapesThatPaddingWouldBlowUp) {
  const at::Tensor own = is_last() ? at::ones({1, 1 << 19}) : at::ones({1 << 19, 1});
  EXPECT_THAT(error_of_concatenating(own, {.pad_value = 0}),
              AllOf(HasSubstr("padded to"), HasSubstr("TiB")));
}

TEST_F(GatherMismatch, OfPadValues) {
  EXPECT_THAT(error_of_concatenating(record(), {.pad_value = is_last() ? 1 : 0}),
              HasSubstr("the pad_value is 1 on " + last_rank()));
}

TEST_F(GatherMismatch, OfLoneNumbers) {
  EXPECT_THAT(error_of_concatenating(std::pair(record(), rank())),
              HasSubstr("value[1] differs between rank 0 and rank 1"));
}

TEST_F(GatherMismatch, OfTypes) {
  EXPECT_THAT(is_last() ? error_of_concatenating(std::vector<float>{1})
                        : error_of_concatenating(std::vector<int>{1}),
              AllOf(HasSubstr("vector<float"), HasSubstr("vector<int")));
}

}  // namespace
}  // namespace lockstep::testing
