// Sums with int8 and int4 compression. codec_test.cpp has the rounding of one block.
#include <gmock/gmock.h>

#include <cfenv>
#include <cmath>
#include <random>

#include "gpu/gpu_double.h"
#include "support/blocks.h"
#include "support/job.h"
#include "support/table.h"

namespace ringfuse::test {
namespace {

constexpr std::array kCompressions{Compression::kInt8, Compression::kInt4};

// Neighbouring blocks differ in size by up to a million. Every seventh value is zero on all ranks,
// and whole blocks are zero on some ranks or on all.
Floats inputs_on(int rank, std::size_t count) {
  std::minstd_rand random(rank + 1);
  std::normal_distribution<float> normal;
  Floats values(count);
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t place = i / kBlock % 11;
    const bool is_zero = i % 7 == 3 || place == 4 || place == 5 + std::size_t(rank % 2);
    values[i] = is_zero ? 0 : std::ldexp(normal(random), int(i / kBlock % 3) * 10 - 10);
  }
  return values;
}

// The exact sum of some ranks' inputs, and how far a quantized one may be from it.
class Oracle {
 public:
  Oracle(int ranks, std::size_t count, Compression compression)
      : sums_(count), step_(1.01 / (compression == Compression::kInt8 ? 127 : 7)) {
    for (int rank = 0; rank < ranks; ++rank) inputs_.push_back(inputs_on(rank, count));
    for (const Floats& input : inputs_) {
      for (std::size_t i = 0; i < count; ++i) sums_[i] += input[i];
    }
  }

  [[nodiscard]] double sum(std::size_t index) const { return sums_[index]; }

  // `got` stands for the elements from `first` on. A step for each sender, and one of the result's.
  template <class Values>
  void check(const Values& got, std::size_t first = 0, double scale = 1, int roundings = 2) const {
    for (std::size_t begin = 0; begin < got.size(); begin += kBlock) {
      const std::size_t end = std::min(begin + kBlock, got.size());
      double inward = 0;
      for (const Floats& input : inputs_)
        inward += step_ * largest(input, first + begin, first + end);
      const double outward = step_ * (largest(sums_, first + begin, first + end) + inward);
      for (std::size_t i = begin; i < end; ++i) {
        const double wanted = sums_[first + i];
        const double bound = wanted == 0 ? 0 : inward + (roundings - 1) * outward;
        ASSERT_NEAR(double(got[i]), scale * wanted, scale * bound) << i << " of " << got.size();
      }
    }
  }

 private:
  template <class Values>
  static double largest(const Values& values, std::size_t begin, std::size_t end) {
    double most = 0;
    for (std::size_t i = begin; i < end; ++i) most = std::max<double>(most, std::abs(values[i]));
    return most;
  }

  std::vector<Floats> inputs_;
  std::vector<double> sums_;
  double step_;
};

Floats summed(Communicator& communicator, Floats values, Compression compression,
              const std::string& name = "") {
  communicator.allreduce(view(values), view(values),
                         {.name = name, .op = ReduceOp::kSum, .compression = compression});
  return values;
}

void expect_same_bits_on_all_ranks(Communicator& communicator, const Floats& values) {
  Floats first = values;
  communicator.broadcast(view(first), view(first), 0);
  EXPECT_TRUE(
      std::ranges::equal(std::as_bytes(std::span(first)), std::as_bytes(std::span(values))));
}

// Short messages, so that short tensors too take several chunks.
Job paced(Job job, std::size_t message_bytes = 512, std::size_t lanes = 3) {
  job.settings.message_bytes = message_bytes;
  job.settings.lanes = lanes;
  return job;
}

class Quantized : public testing::TestWithParam<Job> {};

TEST_P(Quantized, TheErrorIsBoundedByEachBlocksScaleAndAllRanksGetTheSameBits) {
  paced(GetParam()).run([](Communicator& communicator) {
    for (const Compression compression : kCompressions) {
      for (const std::size_t count : {0, 1, 63, 65, 1000, 20'011}) {
        const Floats got = summed(communicator, inputs_on(communicator.rank(), count), compression);
        expect_same_bits_on_all_ranks(communicator, got);
        if (communicator.rank() > 0) continue;
        const int roundings = communicator.cross_size() == 2 ? 1 : 2;
        Oracle(communicator.size(), count, compression).check(got, 0, 1, roundings);
      }
    }
  });
}

TEST_P(Quantized, ARanksRoundingModeChangesNoBit) {
  GetParam().run([](Communicator& communicator) {
    Floats values = inputs_on(communicator.rank(), 1000);
    if (communicator.rank() == 0) std::fesetround(FE_TOWARDZERO);
    communicator.allreduce(view(values), view(values),
                           {.postscale = 0.1, .compression = Compression::kInt8});
    std::fesetround(FE_TONEAREST);
    expect_same_bits_on_all_ranks(communicator, values);
  });
}

TEST_P(Quantized, AReducescatterRoundsOnce) {
  paced(GetParam()).run([](Communicator& communicator) {
    for (const Compression compression : kCompressions) {
      for (const std::size_t share : {1, 70, 1501}) {
        Floats input = inputs_on(communicator.rank(), share * communicator.size());
        Floats output(share);
        communicator.reducescatter(view(input), view(output), {.compression = compression});
        Oracle(communicator.size(), input.size(), compression)
            .check(output, share * communicator.rank(), 1.0 / communicator.size(), 1);
      }
    }
  });
}

TEST_P(Quantized, InfinitiesAndNaNsReachEveryRankAndSpareTheirNeighbours) {
  GetParam().run([](Communicator& communicator) {
    const bool is_first = communicator.rank() == 0;
    const bool is_last = communicator.rank() == communicator.size() - 1;
    for (const Compression compression : kCompressions) {
      const Floats got =
          summed(communicator,
                 {is_first ? kInfinity : 1, is_last ? -kInfinity : 1, is_last ? std::nanf("") : 1,
                  is_first  ? kInfinity
                  : is_last ? -kInfinity
                            : 1,
                  0, 1},
                 compression);
      EXPECT_THAT(
          got, testing::ElementsAre(kInfinity, -kInfinity, testing::IsNan(), testing::IsNan(), 0,
                                    testing::FloatNear(float(communicator.size()), got[5] * 0.4F)));
    }
  });
}

INSTANTIATE_TEST_SUITE_P(, Quantized,
                         testing::Values(host_each(2), host_each(3), host_each(5), host_each(16),
                                         Job{"aabb"}, Job{"aabbb"}, Job{"abbbcc"},
                                         Job{"aaabbbbccc"}),
                         testing::PrintToStringParamName());

TEST(QuantizedSums, HaveNoBiasWhenOneInputIsSummedAgainAndAgain) {
  constexpr int kRepeats = 300;
  constexpr std::size_t kCount = 128;
  for (const Job& job : {host_each(3), Job{"aabb"}}) {
    job.run([](Communicator& communicator) {
      const Oracle oracle(communicator.size(), kCount, Compression::kInt4);
      for (const std::string name : {"", "named"}) {
        std::vector<double> errors(kCount);
        std::vector<double> squares(kCount);
        for (int repeat = 0; repeat < kRepeats; ++repeat) {
          const Floats got = summed(communicator, inputs_on(communicator.rank(), kCount),
                                    Compression::kInt4, name);
          for (std::size_t i = 0; i < kCount; ++i) {
            errors[i] += got[i] - oracle.sum(i);
            squares[i] += std::pow(got[i] - oracle.sum(i), 2);
          }
        }
        EXPECT_GT(squares[0], 0);
        // An error that came back each time would be 17 standard errors.
        for (std::size_t i = 0; i < kCount; ++i) {
          EXPECT_LE(std::abs(errors[i]), 4.5 * std::sqrt(squares[i])) << i;
        }
      }
    });
  }
}

// Each block begins with 7 or -7, so that int4's step is 1 on every rank, and in an odd number's
// sum.
Floats fractions_on(int rank, std::size_t count) {
  std::minstd_rand random(rank + 1);
  std::uniform_real_distribution<float> uniform(-1, 1);
  Floats values(count);
  for (std::size_t i = 0; i < count; ++i) {
    values[i] = i % kBlock > 0 ? uniform(random) : rank % 2 == 0 ? 7 : -7;
  }
  return values;
}

// The variance, in sixths, of `got`: the ranks' sum of `count` fractions, from element `first` on.
double sixths_in(const Floats& got, int ranks, std::size_t count, std::size_t first) {
  Floats exact(count);
  for (int rank = 0; rank < ranks; ++rank) {
    std::ranges::transform(exact, fractions_on(rank, count), exact.begin(), std::plus());
  }
  double squares = 0;
  for (std::size_t i = 0; i < got.size(); ++i) squares += std::pow(got[i] - exact[first + i], 2);
  return 6 * squares / double(got.size()) * kBlock / (kBlock - 1);
}

// Rounded alone, a uniform fraction gains a variance of 1/6. Two that are paired gain 1/6 together.
TEST(QuantizedSums, SendersRoundInAntitheticPairsWhichHalvesTheirVariance) {
  constexpr std::size_t kCount = 15 * 40 * kBlock;
  for (const int hosts : {2, 3, 5}) {
    host_each(hosts).run([&](Communicator& communicator) {
      Floats input = fractions_on(communicator.rank(), kCount);
      Floats share(kCount / hosts);
      communicator.reducescatter(view(input), view(share),
                                 {.op = ReduceOp::kSum, .compression = Compression::kInt4});
      const int pairs = hosts / 2;
      EXPECT_NEAR(sixths_in(share, hosts, kCount, share.size() * communicator.rank()), pairs,
                  0.1 * pairs);
      const int of_the_sum = hosts > 2 ? 1 : 0;
      EXPECT_NEAR(sixths_in(summed(communicator, input, Compression::kInt4), hosts, kCount, 0),
                  pairs + of_the_sum, 0.1 * pairs);
    });
  }
}

TEST(QuantizedSums, AReducescatterPairsTheSendersOfOtherHosts) {
  constexpr std::size_t kShare = 150 * kBlock;
  Job{"aabb"}.run([&](Communicator& communicator) {
    Floats input = fractions_on(communicator.rank(), 4 * kShare);
    Floats share(kShare);
    communicator.reducescatter(view(input), view(share),
                               {.op = ReduceOp::kSum, .compression = Compression::kInt4});
    EXPECT_NEAR(sixths_in(share, 4, 4 * kShare, kShare * communicator.rank()), 1, 0.1);
  });
}

TEST(QuantizedSums, RepeatHoweverTheyAreFusedAndPaced) {
  for (const Job& base : {host_each(3), Job{"aabbb"}}) {
    std::vector<std::vector<Floats>> results;
    Job unfused = paced(base, 4096, 1);
    unfused.settings.fusion_threshold = 0;
    for (const Job& job : {base, paced(base), unfused}) {
      job.run([&](Communicator& communicator) {
        std::vector<Floats> tensors;
        for (const std::size_t count : {5, 9001, 130}) {
          tensors.push_back(inputs_on(communicator.rank(), count));
        }
        std::vector<Handle> handles;
        for (Floats& tensor : tensors) {
          handles.push_back(communicator.allreduce_async(view(tensor), view(tensor),
                                                         {.compression = Compression::kInt8}));
        }
        for (const Handle& handle : handles) handle.wait();
        if (communicator.rank() == 0) results.push_back(tensors);
      });
    }
    EXPECT_THAT(results, testing::Each(results[0]));
  }
}

TEST(QuantizedSums, ATinyTensorKeepsItsScaleBesideAHugeOne) {
  host_each(2).run([](Communicator& communicator) {
    Floats huge(70, 1e30F);
    Floats tiny(3, 1e-30F);
    Floats more = huge;
    communicator.grouped_allreduce({view(huge), view(tiny), view(more)},
                                   {view(huge), view(tiny), view(more)},
                                   {.compression = Compression::kInt8});
    EXPECT_THAT(tiny, testing::Each(testing::FloatNear(1e-30F, 2e-32F)));
    EXPECT_THAT(more, testing::Each(testing::FloatNear(1e30F, 2e28F)));
  });
}

TEST(QuantizedSums, TakeStridesOtherFloatsAndScales) {
  constexpr std::int64_t kRows = 333;
  constexpr std::int64_t kColumns = 3;
  for (const Job& job : {host_each(2), Job{"aab"}}) {
    paced(job).run([&](Communicator& communicator) {
      const Floats own = inputs_on(communicator.rank(), kRows * kColumns);
      for (const DType dtype : {DType::kFloat32, DType::kFloat64, DType::kBFloat16}) {
        Table input(dtype, kRows, kColumns, Scalars(own.begin(), own.end()), Layout::kColumnMajor);
        Table output(dtype, kRows, kColumns, {},
                     communicator.rank() == 0 ? Layout::kRowMajor : Layout::kColumnMajor);
        communicator.allreduce(
            input.view(), output.view(),
            {.prescale = 0.5, .postscale = 6, .compression = Compression::kInt8});
        Oracle(communicator.size(), own.size(), Compression::kInt8)
            .check(output.values(), 0, 3.0 / communicator.size(),
                   dtype == DType::kBFloat16 ? 3 : 2);
      }
    });
  }
}

TEST(QuantizedSums, GoOnAfterARankHasJoined) {
  for (const Job& job : {host_each(3), Job{"aab"}}) {
    paced(job).run([](Communicator& communicator) {
      for (int epoch = 0; epoch < 2; ++epoch) {
        for (int step = 0; step < 2 && communicator.rank() < 2; ++step) {
          const Floats got =
              summed(communicator, inputs_on(communicator.rank(), 2001), Compression::kInt8, "g");
          Oracle(2, got.size(), Compression::kInt8).check(got);
        }
        communicator.join();
      }
    });
  }
}

TEST(QuantizedSums, AreExactOnOneHostAndForIntegersAndOtherOps) {
  one_host(2).run([](Communicator& communicator) {
    std::vector<double> values{1 + 0x1p-40, 1e6};
    communicator.allreduce(view(values), view(values), {.compression = Compression::kInt4});
    EXPECT_THAT(values, testing::ElementsAre(1 + 0x1p-40, 1e6));
  });
  host_each(2).run([](Communicator& communicator) {
    std::vector<int> integers{1, 100'001};
    Floats floats{0.3F, 1e6F};
    communicator.allreduce(view(integers), view(integers), {.compression = Compression::kInt4});
    communicator.allreduce(view(floats), view(floats),
                           {.op = ReduceOp::kMax, .compression = Compression::kInt4});
    EXPECT_THAT(integers, testing::ElementsAre(1, 100'001));
    EXPECT_THAT(floats, testing::ElementsAre(0.3F, 1e6F));
  });
}

TEST(QuantizedSums, AreAnErrorOnAGpu) {
  Job job = one_host(2);
  job.gpus = std::make_shared<GpuDouble>();
  job.run([](Communicator& communicator) {
    Floats values{1};
    TensorView tensor = view(values);
    tensor.gpu = 0;
    EXPECT_THAT(message_of<UnsupportedError>([&] {
                  communicator.allreduce(tensor, tensor, {.compression = Compression::kInt8});
                }),
                testing::HasSubstr("int8 compression is for tensors on the CPU"));
  });
}

}  // namespace
}  // namespace ringfuse::test
