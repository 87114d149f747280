#include <gmock/gmock.h>

#include <numeric>

#include "collectives/fused.h"
#include "ops/plan.h"
#include "ops/requests.h"
#include "support/job.h"

namespace ringfuse::test {
namespace {

using testing::ElementsAre;

OperationPtr sum_of_bytes(std::int64_t bytes, ReduceOptions options = {},
                          DType dtype = DType::kInt8, std::size_t tensors = 1) {
  std::vector<TensorView> group(tensors);
  for (TensorView& tensor : group) {
    tensor = TensorView::allocate(dtype, {bytes / std::int64_t(size_of(dtype))});
  }
  std::vector<TensorView> outputs = group;
  return make_reduction({Kind::kAllreduce, true}, group, outputs, std::move(options),
                        Topology(0, std::array{0}));
}

std::vector<std::size_t> batch_bytes(const std::vector<OperationPtr>& operations,
                                     std::uint64_t threshold) {
  std::vector<std::size_t> bytes;
  std::vector<Batch> batches;
  plan_batches(operations, threshold, batches);
  for (const Batch& batch : batches) bytes.push_back(batch.bytes);
  return bytes;
}

TEST(Plan, FillsBatchesUpToTheThreshold) {
  const std::vector operations{sum_of_bytes(40), sum_of_bytes(500), sum_of_bytes(60),
                               sum_of_bytes(1)};
  EXPECT_THAT(batch_bytes(operations, 100), ElementsAre(100, 500, 1));
  EXPECT_THAT(batch_bytes(operations, 1000), ElementsAre(601));
  EXPECT_THAT(batch_bytes(operations, 0), ElementsAre(40, 500, 60, 1));
}

TEST(Plan, FusesOnlyWhatOneTransferCanCarry) {
  const std::vector operations{sum_of_bytes(1),
                               sum_of_bytes(2, {.op = ReduceOp::kMax}),
                               sum_of_bytes(4, {.prescale = 2}),
                               sum_of_bytes(8, {.postscale = 2}),
                               sum_of_bytes(16, {}, DType::kFloat32),
                               sum_of_bytes(32, {.bucket = true}, DType::kInt8, 2),
                               sum_of_bytes(128, {.bucket = true}),
                               sum_of_bytes(256)};
  EXPECT_THAT(batch_bytes(operations, 1000), ElementsAre(257, 2, 4, 8, 16, 64, 128));
}

TEST(Fused, EveryRangeReadsAndWritesItsOwnElements) {
  std::vector<std::int16_t> memory(40);
  // A dense run, nothing, a 2x3x2 tensor with its axes reversed, and every other element backwards.
  const std::vector<TensorView> tensors{{memory.data(), DType::kInt16, {3}},
                                        {nullptr, DType::kInt16, {0, 4}},
                                        {&memory[10], DType::kInt16, {2, 3, 2}, {2, 4, 12}},
                                        {&memory[39], DType::kInt16, {3, 1}, {-4, 100}}};
  const std::vector<std::int16_t> places{0,  1,  2,  10, 16, 12, 18, 14, 20,
                                         11, 17, 13, 19, 15, 21, 39, 37, 35};
  Fused fused(DType::kInt16);
  for (const TensorView& tensor : tensors) fused.append(tensor);
  ASSERT_EQ(fused.count(), places.size());

  for (std::size_t begin = 0; begin < places.size(); ++begin) {
    for (std::size_t count = 1; begin + count <= places.size(); ++count) {
      std::iota(memory.begin(), memory.end(), 0);
      std::vector<std::int16_t> expected_memory = memory;
      std::vector<std::int16_t> slice(count);
      fused.gather({begin, count}, reinterpret_cast<std::byte*>(slice.data()));
      ASSERT_THAT(slice, testing::ElementsAreArray(&places[begin], count));
      for (std::int16_t& value : slice) value = expected_memory[value] = std::int16_t(value + 100);
      fused.scatter({begin, count}, reinterpret_cast<const std::byte*>(slice.data()));
      ASSERT_EQ(memory, expected_memory);
    }
  }
}

}  // namespace
}  // namespace ringfuse::test
