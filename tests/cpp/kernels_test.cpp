// Every instruction set that this CPU has, against scalar arithmetic.
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <numeric>
#include <random>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "core/dtype.h"
#include "core/text.h"
#include "kernels/copy.h"
#include "kernels/reduce.h"
#include "support/oracle.h"
#include "support/table.h"

namespace ringfuse::test {
namespace {

using Buffer = std::vector<std::byte>;
__extension__ using Int128 = __int128;

Buffer random_bytes(std::size_t count, std::mt19937_64& random) {
  Buffer bytes(count);
  for (std::byte& byte : bytes) byte = std::byte(random());
  return bytes;
}

template <class T>
T fold(ReduceOp op, const std::vector<Scalar>& values) {
  T total = T(values[0]);
  for (std::size_t i = 1; i < values.size(); ++i) {
    const T value = T(values[i]);
    if (op == ReduceOp::kSum) total += value;
    if (op == ReduceOp::kProduct) total *= value;
    if (op == ReduceOp::kMin && (value < total || std::isnan(values[i]))) total = value;
    if (op == ReduceOp::kMax && (value > total || std::isnan(values[i]))) total = value;
  }
  return total;
}

Scalar expected_integer(const Reduction& reduction, const std::vector<Scalar>& values) {
  Int128 total = 1;
  if (reduction.op == ReduceOp::kProduct) {
    for (const Scalar value : values) total = std::uint64_t(total) * std::uint64_t(Int128(value));
  } else {
    total = fold<Int128>(reduction.op, values);
  }
  if (reduction.divisor == 1) total = Int128(rounded(reduction.dtype, std::uint64_t(total)));
  const Int128 quotient = total / reduction.divisor;
  if (reduction.scale == 1) return Scalar(quotient);
  const bool is_signed = rounded(reduction.dtype, -1) < 0;
  const Scalar limit = std::ldexp(1.L, int(8 * size_of(reduction.dtype)) - (is_signed ? 1 : 0));
  const Scalar scaled = std::trunc(double(total) / reduction.divisor * reduction.scale);
  return std::clamp(scaled, is_signed ? -limit : 0, limit - 1);
}

Scalar expected(const Reduction& reduction, std::vector<Scalar> values) {
  if (is_integer(reduction.dtype)) return expected_integer(reduction, values);
  if (real_part_of(reduction.dtype) == DType::kFloat64) {
    return fold<double>(reduction.op, values) / reduction.divisor * reduction.scale;
  }
  // A bfloat16 sum has float's precision, but must not overflow on its way.
  const auto large = [](Scalar value) { return std::abs(value) > 1e30; };
  const bool at_risk = reduction.dtype == DType::kBFloat16 && reduction.op == ReduceOp::kSum &&
                       std::any_of(values.begin(), values.end(), large);
  const Scalar room = at_risk ? 64 : 1;
  for (Scalar& value : values) value /= room;
  const float total = fold<float>(reduction.op, values) / float(reduction.divisor);
  return rounded(reduction.dtype, room * (total * float(reduction.scale)));
}

// Reduces into a new buffer and over the last source at once, and checks both.
void check(const Reduction& reduction, const std::vector<Buffer>& inputs) {
  const std::size_t bytes = inputs[0].size();
  Buffer fresh(bytes);
  std::vector<Buffer> scratch = inputs;
  std::vector<const std::byte*> sources;
  for (const Buffer& input : scratch) sources.push_back(input.data());
  reduce(reduction, sources, std::vector{fresh.data(), scratch.back().data()},
         bytes / size_of(reduction.dtype));
  ASSERT_EQ(fresh, scratch.back());
  for (std::size_t i = 0; i < bytes / size_of(real_part_of(reduction.dtype)); ++i) {
    std::vector<Scalar> values;
    for (const Buffer& input : inputs) values.push_back(load(reduction.dtype, input.data(), i));
    const Scalar want = expected(reduction, values);
    const Scalar got = load(reduction.dtype, fresh.data(), i);
    const bool same_zero = is_integer(reduction.dtype) || std::signbit(want) == std::signbit(got);
    ASSERT_TRUE(std::isnan(want) ? std::isnan(got) : got == want && same_zero)
        << name_of(reduction.dtype) << ' ' << name_of(reduction.op) << " / " << reduction.divisor
        << " * " << reduction.scale << " of " << testing::PrintToString(values) << " gave " << got
        << ", not " << want;
  }
}

class Kernels : public testing::TestWithParam<std::int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  // Random bits reach every exponent, NaN and overflow. `tame` values are near enough in size
  // for their sums to round.
  std::vector<Buffer> make_inputs(DType dtype, int sources, std::size_t count, bool tame) {
    std::vector<Buffer> inputs;
    std::uniform_real_distribution<double> uniform(-9, 9);
    for (int source = 0; source < sources; ++source) {
      inputs.push_back(random_bytes(count * size_of(dtype), random_));
      for (std::size_t i = 0; tame && i < count; ++i) {
        store(dtype, inputs.back().data(), i, uniform(random_));
      }
    }
    return inputs;
  }

  std::mt19937_64 random_{1};
};

TEST_P(Kernels, EveryDtypeAndOpMatchesScalarArithmetic) {
  for (const DType dtype : reducible_dtypes()) {
    for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kMin, ReduceOp::kMax, ReduceOp::kProduct}) {
      if (is_complex(dtype) && op != ReduceOp::kSum) continue;
      for (const int sources : {1, 2, 3, 4, 7}) {
        for (const std::size_t count : {1, 7, 64, 531}) {
          const auto inputs = make_inputs(dtype, sources, count, count != 64 && sources % 3 != 1);
          check({dtype, op}, inputs);
          check({dtype, op, 1, -1.5}, inputs);
          if (op == ReduceOp::kSum) check({dtype, op, sources}, inputs);
          if (HasFailure()) return;
        }
      }
    }
  }
}

TEST_P(Kernels, EverySixteenBitFloatConvertsAndRoundsToNearestEven) {
  std::vector<std::uint16_t> patterns(1 << 16);
  std::iota(patterns.begin(), patterns.end(), 0);
  const std::span bytes = std::as_bytes(std::span(patterns));
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    // Halving makes ties among the subnormals, and 1.5 makes them everywhere else.
    for (const double scale : {1.0, 0.5, 1.5}) {
      check({.dtype = dtype, .scale = scale}, {Buffer(bytes.begin(), bytes.end())});
    }
  }
}

TEST_P(Kernels, IgnoreTheThreadsFloatingPointMode) {
  const std::vector<float> small(37, 1e-40F);
  const std::vector<float> one(37, 1.F);
  const auto sum = [](const std::vector<float>& a, const std::vector<float>& b) {
    std::vector<float> result(a.size());
    reduce(Reduction(),
           std::vector{std::as_bytes(std::span(a)).data(), std::as_bytes(std::span(b)).data()},
           reinterpret_cast<std::byte*>(result.data()), result.size());
    return result;
  };
  std::fesetround(FE_UPWARD);
#if defined(__x86_64__)
  _mm_setcsr(_mm_getcsr() | 0x8040);
#endif
  const std::vector<float> doubled = sum(small, small);
  const std::vector<float> absorbed = sum(one, small);
  const int rounding = std::fegetround();
#if defined(__x86_64__)
  EXPECT_EQ(_mm_getcsr() & 0x8040, 0x8040U);
#endif
  std::fesetenv(FE_DFL_ENV);
  EXPECT_EQ(rounding, FE_UPWARD);
  EXPECT_EQ(doubled, std::vector<float>(37, 2 * 1e-40F));
  EXPECT_EQ(absorbed, one);
}

TEST_P(Kernels, CopiesMoveExactlyTheirBytes) {
  for (std::size_t bytes = 1; bytes < 300; ++bytes) {
    const Buffer first = random_bytes(bytes, random_);
    const Buffer second = random_bytes(bytes, random_);
    Buffer window(bytes);
    Buffer out(bytes);
    copy_bytes(window.data(), first.data(), bytes);
    drain_and_refill(window.data(), out.data(), second.data(), bytes);
    ASSERT_EQ(out, first);
    ASSERT_EQ(window, second);
  }
}

INSTANTIATE_TEST_SUITE_P(, Kernels, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return cat(hwy::TargetName(target.param)); });

}  // namespace
}  // namespace ringfuse::test
