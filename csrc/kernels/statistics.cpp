#include "kernels/statistics.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "core/strided.h"
#include "kernels/convert.h"
#include "kernels/float_mode.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/statistics.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#ifndef RINGFUSE_KERNELS_STATISTICS_SUMS
#define RINGFUSE_KERNELS_STATISTICS_SUMS
namespace ringfuse {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The sums are of distances from `origin`, so that a large mean does not cancel a small variance.
struct Sums {
  double origin = 0;
  double min = kInfinity, max = -kInfinity, abs_min = kInfinity;
  double sum = 0, squares = 0, abs_sum = 0, abs_squares = 0, product = 1, zeros = 0;
};

}  // namespace ringfuse
#endif

HWY_BEFORE_NAMESPACE();
namespace ringfuse::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// `count` is a multiple of the lanes.
template <class D, class T>
void add_vectors(D d, const T* values, std::size_t count, Sums& sums) {
  const auto zero = hn::Zero(d);
  const auto one = hn::Set(d, 1);
  const auto origin = hn::Set(d, sums.origin);
  const auto abs_origin = hn::Abs(origin);
  auto min = hn::Set(d, sums.min), max = hn::Set(d, sums.max), abs_min = hn::Set(d, sums.abs_min);
  auto sum = zero, squares = zero, abs_sum = zero, abs_squares = zero, zeros = zero, product = one;
  for (std::size_t at = 0; at < count; at += hn::Lanes(d)) {
    auto value = zero;
    if constexpr (std::is_same_v<T, double>) {
      value = hn::LoadU(d, values + at);
    } else {
      value = hn::PromoteTo(d, hn::LoadU(hn::Rebind<T, D>(), values + at));
    }
    const auto magnitude = hn::Abs(value);
    const auto distance = hn::Sub(value, origin);
    const auto abs_distance = hn::Sub(magnitude, abs_origin);
    min = hn::Min(min, value);
    max = hn::Max(max, value);
    abs_min = hn::Min(abs_min, magnitude);
    sum = hn::Add(sum, distance);
    squares = hn::MulAdd(distance, distance, squares);
    abs_sum = hn::Add(abs_sum, abs_distance);
    abs_squares = hn::MulAdd(abs_distance, abs_distance, abs_squares);
    product = hn::Mul(product, value);
    zeros = hn::Add(zeros, hn::IfThenElseZero(hn::Eq(value, zero), one));
  }
  sums.min = hn::GetLane(hn::MinOfLanes(d, min));
  sums.max = hn::GetLane(hn::MaxOfLanes(d, max));
  sums.abs_min = hn::GetLane(hn::MinOfLanes(d, abs_min));
  sums.sum += hn::GetLane(hn::SumOfLanes(d, sum));
  sums.squares += hn::GetLane(hn::SumOfLanes(d, squares));
  sums.abs_sum += hn::GetLane(hn::SumOfLanes(d, abs_sum));
  sums.abs_squares += hn::GetLane(hn::SumOfLanes(d, abs_squares));
  sums.zeros += hn::GetLane(hn::SumOfLanes(d, zeros));
  std::array<double, hn::MaxLanes(D())> factors{};
  hn::StoreU(product, d, factors.data());
  for (std::size_t lane = 0; lane < hn::Lanes(d); ++lane) sums.product *= factors[lane];
}

template <class T>
void add(const T* values, std::size_t count, Sums& sums) {
  const hn::ScalableTag<double> d;
  const std::size_t whole = count - count % hn::Lanes(d);
  add_vectors(d, values, whole, sums);
  add_vectors(hn::CappedTag<double, 1>(), values + whole, count - whole, sums);
}

// A finite value times zero is zero, and any other gives a NaN.
template <class T>
bool all_finite(const T* values, std::size_t count) {
  const hn::ScalableTag<T> d;
  const std::size_t lanes = hn::Lanes(d);
  const auto zero = hn::Zero(d);
  auto even = zero, odd = zero;
  std::size_t at = 0;
  for (; at + 2 * lanes <= count; at += 2 * lanes) {
    even = hn::Or(even, hn::Mul(hn::LoadU(d, values + at), zero));
    odd = hn::Or(odd, hn::Mul(hn::LoadU(d, values + at + lanes), zero));
  }
  return hn::AllTrue(d, hn::Eq(hn::Or(even, odd), zero)) &&
         std::all_of(values + at, values + count, [](T value) { return std::isfinite(value); });
}

void add_floats(const float* values, std::size_t count, Sums& sums) { add(values, count, sums); }
void add_doubles(const double* values, std::size_t count, Sums& sums) { add(values, count, sums); }
bool finite_floats(const float* values, std::size_t count) { return all_finite(values, count); }
bool finite_doubles(const double* values, std::size_t count) { return all_finite(values, count); }

}  // namespace
}  // namespace ringfuse::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ringfuse {
namespace {

HWY_EXPORT(add_floats);
HWY_EXPORT(add_doubles);
HWY_EXPORT(finite_floats);
HWY_EXPORT(finite_doubles);

constexpr std::size_t kBlock = 4096;
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

void add_block(const float* values, std::size_t count, Sums& sums) {
  HWY_DYNAMIC_DISPATCH(add_floats)(values, count, sums);
}
void add_block(const double* values, std::size_t count, Sums& sums) {
  HWY_DYNAMIC_DISPATCH(add_doubles)(values, count, sums);
}
bool is_finite(const float* values, std::size_t count) {
  return HWY_DYNAMIC_DISPATCH(finite_floats)(values, count);
}
bool is_finite(const double* values, std::size_t count) {
  return HWY_DYNAMIC_DISPATCH(finite_doubles)(values, count);
}

// Calls `visit(values, block)` with dense floats or doubles, until it returns false.
template <class Visit>
void for_each_block(const TensorView& tensor, Visit visit) {
  const DType dtype = tensor.dtype;
  if (!has_statistics(tensor)) {
    throw std::invalid_argument("statistics need a real floating-point tensor in host memory");
  }
  const DefaultFloatMode mode;
  const bool dense = is_dense(tensor);
  // NOLINTBEGIN(*-member-init): written before they are read
  alignas(double) std::array<std::byte, kBlock * sizeof(double)> gathered;
  alignas(float) std::array<std::byte, kBlock * sizeof(float)> widened;
  // NOLINTEND(*-member-init)
  for (const Range block : Range{0, tensor.count()}.slices(kBlock)) {
    const std::byte* data = gathered.data();
    if (dense) {
      data = static_cast<const std::byte*>(tensor.data) + block.begin * size_of(dtype);
    } else {
      copy_from_strided(tensor, block, gathered.data());
    }
    if (dtype < DType::kFloat32) {
      convert(dtype, data, DType::kFloat32, widened.data(), block.count);
      data = widened.data();
    }
    const bool goes_on = dtype == DType::kFloat64
                             ? visit(reinterpret_cast<const double*>(data), block)
                             : visit(reinterpret_cast<const float*>(data), block);
    if (!goes_on) return;
  }
}

// Where a distance is not finite, the sums of distances say nothing.
void redo_plainly(const TensorView& tensor, Statistics& result) {
  result.sum = result.abs_sum = result.square_sum = 0;
  for_each_block(tensor, [&](const auto* values, Range block) {
    for (std::size_t i = 0; i < block.count; ++i) {
      const double value = values[i];
      result.sum += value;
      result.abs_sum += std::abs(value);
      result.square_sum += value * value;
      result.nans += std::isnan(value) ? 1 : 0;
      result.infinities += std::isinf(value) ? 1 : 0;
    }
    return true;
  });
  if (result.nans > 0) result.min = result.max = result.abs_min = result.abs_max = kNaN;
  result.variance = result.abs_variance = result.nans + result.infinities > 0 ? kNaN : kInfinity;
}

}  // namespace

Statistics statistics_of(const TensorView& tensor) {
  Sums sums;
  for_each_block(tensor, [&](const auto* values, Range block) {
    if (block.begin == 0) sums.origin = values[0];
    add_block(values, block.count, sums);
    return true;
  });
  const auto count = double(tensor.count());
  if (count == 0) return {kNaN, kNaN, 0, kNaN, kNaN, kNaN, 0, kNaN, 0, 1, 0, 0, 0};

  const auto variance = [&](double sum, double squares) {
    return std::max(0.0, (squares - sum * (sum / count)) / count);
  };
  Statistics result{};
  result.min = sums.min;
  result.max = sums.max;
  result.sum = sums.sum + count * sums.origin;
  result.variance = variance(sums.sum, sums.squares);
  result.abs_min = sums.abs_min;
  result.abs_max = std::max(std::abs(sums.min), std::abs(sums.max));
  result.abs_sum = sums.abs_sum + count * std::abs(sums.origin);
  result.abs_variance = variance(sums.abs_sum, sums.abs_squares);
  result.square_sum = count * result.abs_variance + result.abs_sum * (result.abs_sum / count);
  result.product = sums.product;
  result.zeros = sums.zeros;
  if (!std::isfinite(sums.squares)) redo_plainly(tensor, result);
  // One lane's product may overflow while another's reaches zero.
  if (std::isnan(result.product) && result.nans + result.infinities == 0) result.product = 0;
  return result;
}

std::optional<std::size_t> first_non_finite(const TensorView& tensor) {
  std::optional<std::size_t> found;
  for_each_block(tensor, [&](const auto* values, Range block) {
    if (is_finite(values, block.count)) return true;
    const auto finite = [](auto value) { return std::isfinite(value); };
    found =
        block.begin + std::size_t(std::find_if_not(values, values + block.count, finite) - values);
    return false;
  });
  return found;
}

}  // namespace ringfuse
#endif
