#include "core/overlap.h"

#include <gmock/gmock.h>

#include <array>
#include <random>

#include "support/job.h"

namespace ringfuse::test {
namespace {

using testing::HasSubstr;

constexpr std::size_t kArena = 1024;
using Uses = std::array<int, kArena>;

TensorView draw_view(std::mt19937& random, std::byte* arena) {
  const auto between = [&](int low, int high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  TensorView tensor{arena + kArena / 2 + between(-20, 20),
                    std::array{DType::kInt8, DType::kInt16, DType::kInt32}.at(between(0, 2))};
  for (int d = between(0, 3); d > 0; --d) {
    tensor.shape.push_back(between(1, 4));
    tensor.strides.push_back(std::int64_t{between(-12, 12)} * between(1, 4));
  }
  return tensor;
}

// How many elements cover each byte.
Uses uses_of(const TensorView& tensor, const std::byte* arena) {
  Uses uses{};
  for (std::size_t element = 0; element < tensor.count(); ++element) {
    std::int64_t offset = static_cast<std::byte*>(tensor.data) - arena;
    auto rest = std::int64_t(element);
    for (std::size_t d = 0; d < tensor.shape.size(); rest /= tensor.shape[d++]) {
      offset += rest % tensor.shape[d] * tensor.strides[d];
    }
    for (std::size_t byte = 0; byte < size_of(tensor.dtype); ++byte) ++uses.at(offset + byte);
  }
  return uses;
}

TEST(Overlap, AgreesWithCountingEveryByte) {
  std::array<std::byte, kArena> arena{};
  std::mt19937 random(1);  // NOLINT(*-msc51-cpp,bugprone-random-generator-seed): to repeat
  std::array<int, 2> verdicts{};
  for (int trial = 0; trial < 3000; ++trial) {
    const TensorView a = draw_view(random, arena.data());
    const TensorView b = draw_view(random, arena.data());
    const Uses of_a = uses_of(a, arena.data());
    const Uses of_b = uses_of(b, arena.data());
    bool shared = false;
    for (std::size_t byte = 0; byte < kArena; ++byte) shared |= of_a.at(byte) * of_b.at(byte) > 0;
    ASSERT_EQ(overlap(a, b), shared) << trial;
    ASSERT_EQ(overlaps_itself(a), std::ranges::max(of_a) > 1) << trial;
    ++verdicts.at(shared ? 1 : 0);
  }
  EXPECT_THAT(verdicts, testing::Each(testing::Gt(500)));
}

TEST(Overlap, IsSettledForLargeViewsThatInterleave) {
  std::array<float, 2> start{};
  const auto every = [&](std::int64_t step, std::size_t first) {
    return TensorView{&start.at(first), DType::kFloat32, {std::int64_t{1} << 32}, {4 * step}};
  };
  EXPECT_FALSE(overlap(every(2, 0), every(2, 1)));
  EXPECT_FALSE(overlap(every(6, 0), every(4, 1)));
  EXPECT_TRUE(overlap(every(2, 0), every(3, 1)));
}

TensorView part_of(std::vector<int>& values, std::size_t first, std::int64_t count) {
  TensorView tensor = view(values);
  tensor.data = &values[first];
  tensor.shape = {count};
  return tensor;
}

TEST(Overlap, WithinACallIsRefused) {
  one_host(2).run([](Communicator& communicator) {
    std::vector<int> values(6, 1);
    const std::vector parts{part_of(values, 0, 3), part_of(values, 2, 3)};
    EXPECT_THAT(
        message_of<std::invalid_argument>([&] { communicator.allreduce(parts[0], parts[1]); }),
        HasSubstr("its output overlaps its input"));
    EXPECT_THAT(
        message_of<std::invalid_argument>([&] { communicator.grouped_allreduce(parts, parts); }),
        HasSubstr("tensors 1 and 2 use the same memory"));
    EXPECT_EQ(sum_of(communicator, 1), 2);
    EXPECT_THAT(values, testing::Each(1));
  });
}

TEST(Overlap, WithAnotherSetsOperationIsRefusedUntilItsWait) {
  one_host(2).run([](Communicator& job) {
    Communicator both = job.subset({0, 1});
    std::vector<int> values(4, 1);
    const ReduceOptions sum{.op = ReduceOp::kSum};
    const Handle first = job.allreduce_async(view(values), view(values), sum);
    job.barrier();  // By now it is complete.
    const TensorView tail = part_of(values, 3, 1);
    EXPECT_THAT(message_of<std::invalid_argument>([&] { both.allreduce(tail, tail, sum); }),
                HasSubstr("overlaps memory that allreduce.noname.0 writes to"));
    first.synchronize();
    both.allreduce_async(tail, tail, sum).synchronize();
    EXPECT_THAT(values, testing::ElementsAre(2, 2, 2, 4));
  });
}

TEST(Overlap, WithAnOperationWhoseHandleWasDroppedWaitsForIt) {
  one_host(2).run([](Communicator& communicator) {
    std::vector<int> values{1};
    const ReduceOptions sum{.op = ReduceOp::kSum};
    std::ignore = communicator.allreduce_async(view(values), view(values), sum);
    communicator.allreduce_async(view(values), view(values), sum).synchronize();
    EXPECT_EQ(values[0], 4);
  });
}

}  // namespace
}  // namespace ringfuse::test
