// Every instruction set that this CPU has, against two passes in `long double`.
#include "kernels/statistics.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <random>

#include "core/text.h"
#include "support/table.h"

namespace ringfuse::test {
namespace {

constexpr std::array kFloats{DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};
constexpr Scalar kInfiniteScalar = std::numeric_limits<Scalar>::infinity();

Scalar total_of(const Scalars& values) {
  return std::accumulate(values.begin(), values.end(), Scalar(0));
}

Scalar squares_about(Scalar centre, const Scalars& values) {
  return total_of(generate(values.size(), [&](auto i) { return std::pow(values[i] - centre, 2); }));
}

void expect_moments(const Scalars& values, double min, double max, double sum, double variance) {
  const auto count = Scalar(values.size());
  const auto expected = double(squares_about(total_of(values) / count, values) / count);
  EXPECT_EQ(min, *std::min_element(values.begin(), values.end()));
  EXPECT_EQ(max, *std::max_element(values.begin(), values.end()));
  EXPECT_NEAR(sum, double(total_of(values)), 1e-12 * double(count) * (std::abs(max) + 1));
  EXPECT_NEAR(variance, expected, 1e-10 * expected);
}

class KernelStatistics : public testing::TestWithParam<std::int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

TEST_P(KernelStatistics, MatchTwoPassesForEveryDtypeAndLayout) {
  std::mt19937 random(1);
  std::normal_distribution<double> normal;
  for (const DType dtype : kFloats) {
    for (const std::int64_t rows : {1, 5, 43, 1400}) {
      const auto draw = [&](std::size_t i) { return i % 50 == 49 ? 0 : normal(random); };
      const Layout layout = rows % 2 == 0 ? Layout::kColumnMajor : Layout::kRowMajor;
      Table table(dtype, rows, 3, generate(rows * 3, draw), layout);
      const Scalars values = table.values();
      const Statistics got = statistics_of(table.view());
      expect_moments(values, got.min, got.max, got.sum, got.variance);
      expect_moments(generate(values.size(), [&](auto i) { return std::abs(values[i]); }),
                     got.abs_min, got.abs_max, got.abs_sum, got.abs_variance);
      const auto product =
          double(std::accumulate(values.begin(), values.end(), 1.L, std::multiplies<>()));
      EXPECT_NEAR(got.product, product, 1e-12 * std::abs(product));
      EXPECT_NEAR(got.square_sum, double(squares_about(0, values)), 1e-10 * got.square_sum);
      EXPECT_EQ(got.zeros, std::count(values.begin(), values.end(), 0));
      EXPECT_EQ(got.nans + got.infinities, 0);
      EXPECT_EQ(first_non_finite(table.view()), std::nullopt);
    }
  }
}

TEST_P(KernelStatistics, ALargeMeanDoesNotHideASmallVariance) {
  Table table(DType::kFloat64, 100, 1, generate(100, [](auto i) { return 1e12L + i % 2; }));
  EXPECT_DOUBLE_EQ(statistics_of(table.view()).variance, 0.25);
}

TEST_P(KernelStatistics, ANonFiniteValueIsFoundAtAnyPlace) {
  for (const DType dtype : kFloats) {
    for (const std::size_t place : {0, 1, 17, 63, 4095, 4096, 4198}) {
      for (const Scalar bad : {std::nanl(""), -kInfiniteScalar}) {
        Scalars values(4200, 1);
        values[place] = bad;
        values.back() = -kInfiniteScalar;
        Table table(dtype, 2100, 2, values, place == 17 ? Layout::kColumnMajor : Layout::kRowMajor);
        const Statistics got = statistics_of(table.view());
        EXPECT_EQ(first_non_finite(table.view()), place);
        EXPECT_EQ(got.nans, std::isnan(bad) ? 1 : 0);
        EXPECT_EQ(got.infinities, std::isnan(bad) ? 1 : 2);
        EXPECT_TRUE(std::isnan(bad) ? std::isnan(got.max) : got.max == 1);
        EXPECT_TRUE(std::isnan(bad) ? std::isnan(got.sum) : got.sum == -kInfiniteScalar);
      }
    }
  }
}

TEST_P(KernelStatistics, IntegersAreRefused) {
  Table table(DType::kInt32, 2, 2);
  EXPECT_THROW(statistics_of(table.view()), std::invalid_argument);
}

INSTANTIATE_TEST_SUITE_P(, KernelStatistics, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return cat(hwy::TargetName(target.param)); });

}  // namespace
}  // namespace ringfuse::test
