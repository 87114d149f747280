#include "kernels/codec.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <span>

#include "core/text.h"
#include "support/blocks.h"

namespace ringfuse::test {
namespace {

using Bytes = std::vector<std::byte>;
constexpr std::array kCodecs{Codec{8}, Codec{4}};

Bytes encoded(Codec codec, const Floats& values, std::uint64_t seed) {
  Bytes coded(codec.bytes_for(values.size()));
  return {coded.data(), codec.encode(std::as_bytes(std::span(values)).data(), coded.data(),
                                     values.size(), {seed})};
}

Floats there_and_back(Codec codec, const Floats& values, std::uint64_t seed) {
  Floats back(values.size(), -1);
  const Bytes coded = encoded(codec, values, seed);
  EXPECT_EQ(codec.decode(coded.data(), reinterpret_cast<std::byte*>(back.data()), back.size()),
            coded.data() + coded.size());
  return back;
}

// Blocks of every size from the subnormals to the largest, with zeros, and some with specials.
Floats hard_values() {
  std::mt19937 random(1);
  std::uniform_real_distribution<float> uniform(-1, 1);
  Floats values;
  for (int exponent = -150; exponent <= 128; ++exponent) {
    for (std::size_t i = 0; i < kBlock; ++i) {
      values.push_back(random() % 8 == 0 ? 0 : std::ldexp(uniform(random), exponent));
      if (exponent % 5 != 0 || random() % 8 != 0) continue;
      values.back() = std::array{kInfinity, -kInfinity, std::nanf("")}[random() % 3];
    }
  }
  values.resize(values.size() + kBlock, 0);
  values.resize(values.size() + kBlock, std::numeric_limits<float>::lowest());
  return values;
}

// The distance between two neighbouring codes, at most. Specials take the outermost ones.
double step_of(Codec codec, std::span<const float> block) {
  double largest = 0;
  int codes = (1 << (codec.bits - 1)) - 1;
  if (!std::ranges::all_of(block, [](float value) { return std::isfinite(value); })) --codes;
  for (const float value : block) {
    if (std::isfinite(value)) largest = std::max<double>(largest, std::abs(value));
  }
  return std::max(largest / codes * (1 + 0x1p-7), 0x1p-126);
}

class Codecs : public testing::TestWithParam<std::int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

TEST_P(Codecs, AValueIsWithinOneStepAndZerosAndSpecialsAreKept) {
  const Floats values = hard_values();
  for (const Codec codec : kCodecs) {
    const Floats back = there_and_back(codec, values, 7);
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (std::isnan(values[i])) {
        ASSERT_TRUE(std::isnan(back[i])) << i;
      } else if (values[i] == 0 || std::isinf(values[i])) {
        ASSERT_EQ(back[i], values[i]) << i;
      } else {
        const std::span block = std::span(values).subspan(i / kBlock * kBlock, kBlock);
        ASSERT_NEAR(back[i], values[i], step_of(codec, block)) << i;
      }
    }
  }
}

TEST_P(Codecs, RoundingHasNoBias) {
  constexpr int kRepeats = 4096;
  Floats block(kBlock);
  for (std::size_t i = 0; i < kBlock; ++i) block[i] = std::pow(-0.83F, float(i));
  Floats values;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    values.insert(values.end(), block.begin(), block.end());
  }
  for (const Codec codec : kCodecs) {
    const Floats back = there_and_back(codec, values, 11);
    const double standard_error = step_of(codec, block) / 2 / std::sqrt(kRepeats);
    for (std::size_t i = 0; i < kBlock; ++i) {
      double sum = 0;
      for (std::size_t at = i; at < back.size(); at += kBlock) sum += back[at];
      EXPECT_NEAR(sum / kRepeats, block[i], 4 * standard_error) << i;
    }
  }
}

// The rounding of a scale and of its inverse must not take a value past the largest code.
TEST_P(Codecs, ABlocksLargestValuesKeepTheirSignAndNeverGrow) {
  for (const Codec codec : kCodecs) {
    Floats values;
    const auto limit = float((1 << (codec.bits - 1)) - 1);
    for (int mantissa = 128; mantissa < 256; ++mantissa) {
      const float exact = limit * float(mantissa);
      for (const float value : {exact, std::nextafter(exact, kInfinity)}) {
        for (std::size_t i = 0; i < 16 * kBlock; ++i) values.push_back(i % 2 == 0 ? value : -value);
      }
    }
    const Floats back = there_and_back(codec, values, 13);
    for (std::size_t i = 0; i < values.size(); ++i) {
      ASSERT_NEAR(back[i] / values[i], 1, 1.01 / limit) << values[i];
      ASSERT_LE(back[i] / values[i], 1 + 0x1p-7) << values[i];
    }
  }
}

TEST_P(Codecs, AddingIsDecodingAndThenASum) {
  Floats values(3 * kBlock);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::sin(float(i));
  values[kBlock] = kInfinity;
  values.insert(values.begin() + kBlock, kBlock, 0);
  for (const Codec codec : kCodecs) {
    Floats sum(values.size(), 0.3F);
    codec.decode_and_add(encoded(codec, values, 1).data(), reinterpret_cast<std::byte*>(sum.data()),
                         sum.size());
    Floats wanted = there_and_back(codec, values, 1);
    for (float& value : wanted) value += 0.3F;
    EXPECT_EQ(sum, wanted);
  }
}

TEST_P(Codecs, TheSumOfTwoIsThatOfEachDecoded) {
  const Floats values = hard_values();
  const Floats others(values.rbegin(), values.rend());
  for (const Codec codec : kCodecs) {
    const Bytes first = encoded(codec, values, 1);
    const Bytes second = encoded(codec, others, 2);
    Floats sum(values.size());
    const Codec::Pair ends =
        codec.decode_sum({first.data(), second.data()}, {.divisor = 2, .scale = 0.6},
                         reinterpret_cast<std::byte*>(sum.data()), sum.size());
    EXPECT_EQ(ends, (Codec::Pair{first.data() + first.size(), second.data() + second.size()}));
    const Floats one = there_and_back(codec, values, 1);
    const Floats other = there_and_back(codec, others, 2);
    for (std::size_t i = 0; i < sum.size(); ++i) {
      const float wanted = (one[i] + other[i]) * 0.3F;
      ASSERT_TRUE(sum[i] == wanted || (std::isnan(sum[i]) && std::isnan(wanted))) << i;
    }
  }
}

TEST_P(Codecs, ABlockOfZerosTakesTwoBytesAndChangesNoOtherBlock) {
  Floats values(40 * kBlock);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::sin(float(i));
  const auto clear_two_blocks_of_three = [](Floats& floats) {
    for (std::size_t i = 0; i < floats.size(); ++i) floats[i] *= i / kBlock % 3 == 1 ? 1.F : 0.F;
  };
  for (const Codec codec : kCodecs) {
    Floats wanted = there_and_back(codec, values, 5);
    Floats sparse = values;
    clear_two_blocks_of_three(wanted);
    clear_two_blocks_of_three(sparse);
    EXPECT_EQ(there_and_back(codec, sparse, 5), wanted);
    EXPECT_EQ(encoded(codec, sparse, 5).size(), 13 * codec.block_bytes() + 27 * sizeof(short));
  }
}

TEST_P(Codecs, EveryInstructionSetGivesTheSameBytes) {
  const Floats values = hard_values();
  for (const Codec codec : kCodecs) {
    hwy::SetSupportedTargetsForTest(GetParam());
    const Bytes coded = encoded(codec, values, 3);
    EXPECT_NE(coded, encoded(codec, values, 4));
    hwy::SetSupportedTargetsForTest(0);
    EXPECT_EQ(coded, encoded(codec, values, 3));
  }
}

INSTANTIATE_TEST_SUITE_P(, Codecs, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return cat(hwy::TargetName(target.param)); });

}  // namespace
}  // namespace ringfuse::test
