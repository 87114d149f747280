#include <gmock/gmock.h>

#include <cstring>
#include <limits>
#include <random>

#include "support/job.h"
#include "support/oracle.h"

namespace ringfuse::test {
namespace {

// One for each algorithm: in the header, and small and large in shared memory or on the network.
constexpr std::array<std::int64_t, 2> kLengths{5, 20'000};

// Reduces tensors that hold `value` throughout, and returns the one value that they then hold.
Scalar reduce_value(Communicator& communicator, DType dtype, Scalar value,
                    const ReduceOptions& options = {}) {
  std::vector<Scalar> results;
  for (const std::int64_t length : kLengths) {
    const TensorView tensor = allocate(dtype, {length});
    store(dtype, tensor.data, 0, value);
    auto* bytes = static_cast<char*>(tensor.data);
    for (std::size_t at = size_of(dtype); at < tensor.bytes(); ++at) {
      bytes[at] = bytes[at - size_of(dtype)];
    }
    communicator.allreduce(tensor, tensor, options);
    for (const std::int64_t i : {0L, length / 2, length - 1}) {
      results.push_back(load(dtype, tensor.data, i));
    }
  }
  EXPECT_THAT(results, testing::Each(results[0]));
  return results[0];
}

std::vector<float> noise(int rank, std::size_t count) {
  std::mt19937 random(rank);
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<float> values(count);
  for (float& value : values) value = uniform(random);
  return values;
}

class Numerics : public testing::TestWithParam<Job> {};

TEST_P(Numerics, AnAverageThatFitsItsTypeNeverOverflows) {
  GetParam().run([](Communicator& communicator) {
    const std::vector<std::pair<DType, Scalar>> extremes{
        {DType::kFloat16, 49152},
        {DType::kBFloat16, 0x1.8p127L},
        {DType::kInt8, -128},
        {DType::kUInt8, 255},
        {DType::kInt32, std::numeric_limits<std::int32_t>::max()},
        {DType::kInt64, std::numeric_limits<std::int64_t>::min() + 1},
        {DType::kUInt64, std::numeric_limits<std::uint64_t>::max()}};
    for (const auto& [dtype, value] : extremes) {
      EXPECT_EQ(reduce_value(communicator, dtype, value), value) << ringfuse::name_of(dtype);
    }
  });
}

TEST_P(Numerics, IntegerAveragesTruncateTowardZero) {
  GetParam().run([](Communicator& communicator) {
    const int almost_two_each = communicator.rank() == 0 ? 1 : 2;
    EXPECT_EQ(reduce_value(communicator, DType::kInt32, almost_two_each), 1);
    EXPECT_EQ(reduce_value(communicator, DType::kInt32, -almost_two_each), -1);
  });
}

TEST_P(Numerics, SixteenBitFloatsDoNotRoundAtEachHop) {
  GetParam().run([](Communicator& communicator) {
    // 2048 + 1 is 2048 in float16. The ones are on the last host.
    const int rank = communicator.rank();
    const int value = rank == 0 ? 2048 : rank >= communicator.size() - 2 ? 1 : 0;
    EXPECT_EQ(reduce_value(communicator, DType::kFloat16, value, {.op = ReduceOp::kSum}), 2050);
  });
}

TEST_P(Numerics, PrescaledValuesRoundToTheDtype) {
  GetParam().run([](Communicator& communicator) {
    const ReduceOptions halve{.op = ReduceOp::kSum, .prescale = 0.5};
    EXPECT_EQ(reduce_value(communicator, DType::kInt32, 3, halve), communicator.size());
    EXPECT_EQ(reduce_value(communicator, DType::kFloat16, 0x1p-24L, halve), 0);
  });
}

TEST_P(Numerics, AllRanksGetTheSameBitsAndABucketAlwaysDoes) {
  GetParam().run([](Communicator& communicator) {
    for (const std::int64_t length : kLengths) {
      std::vector<float> alone = noise(communicator.rank(), length);
      std::vector<float> in_company = alone;
      std::vector<float> company(12'345);
      const ReduceOptions bucket{.name = "bucket", .bucket = true};
      communicator.allreduce(view(alone), view(alone), bucket);
      const Handle other = communicator.allreduce_async(view(company), view(company));
      communicator.allreduce(view(in_company), view(in_company), bucket);
      other.wait();
      EXPECT_EQ(alone, in_company);

      std::vector<float> rank_zeros = alone;
      communicator.broadcast(view(rank_zeros), view(rank_zeros), 0);
      EXPECT_EQ(alone, rank_zeros);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(, Numerics, testing::ValuesIn(every_route()),
                         testing::PrintToStringParamName());

TEST(SharedMemory, SumsInRankOrderWhateverTheFusion) {
  constexpr int kRanks = 5;
  for (const std::uint64_t threshold : {0, 1 << 20}) {
    Job{one_host(kRanks).hosts, {.fusion_threshold = threshold}}.run(
        [](Communicator& communicator) {
          std::vector<std::vector<float>> tensors;
          std::vector<Handle> handles;
          for (const std::size_t length : {3, 900, 50'001}) {
            std::vector<float>& tensor = tensors.emplace_back(noise(communicator.rank(), length));
            handles.push_back(
                communicator.allreduce_async(view(tensor), view(tensor), {.op = ReduceOp::kSum}));
          }
          for (const Handle& handle : handles) handle.wait();
          for (const std::vector<float>& tensor : tensors) {
            std::vector<float> expected = noise(0, tensor.size());
            for (int rank = 1; rank < kRanks; ++rank) {
              const std::vector<float> next = noise(rank, tensor.size());
              for (std::size_t i = 0; i < next.size(); ++i) expected[i] += next[i];
            }
            EXPECT_EQ(tensor, expected);
          }
        });
  }
}

}  // namespace
}  // namespace ringfuse::test
