#include "core/strided.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/dtype.h"

namespace ringfuse {
namespace {

// Calls `visit(address, stride, count)` for each run of the range along the innermost axis.
template <class Visit>
void for_each_row(const TensorView& tensor, Range range, Visit visit) {
  if (range.empty()) return;
  std::vector<Axis> axes = merged_axes(tensor);
  std::int64_t offset = 0;
  auto rest = std::int64_t(range.begin);
  for (Axis& axis : axes) {
    axis.index = rest % axis.extent;
    rest /= axis.extent;
    offset += axis.index * axis.stride;
  }
  for (auto left = std::int64_t(range.count); left > 0;) {
    const std::int64_t count = std::min(left, axes[0].extent - axes[0].index);
    visit(static_cast<std::byte*>(tensor.data) + offset, axes[0].stride, count);
    left -= count;
    std::int64_t step = count;
    for (Axis& axis : axes) {
      axis.index += step;
      offset += step * axis.stride;
      if (axis.index < axis.extent) break;
      offset -= axis.extent * axis.stride;
      axis.index = 0;
      step = 1;
    }
  }
}

template <std::size_t kSize>
void copy_each(std::byte* to, std::int64_t to_stride, const std::byte* from,
               std::int64_t from_stride, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * to_stride, from + i * from_stride, kSize);
  }
}

void copy_row(std::byte* to, std::int64_t to_stride, const std::byte* from,
              std::int64_t from_stride, std::int64_t count, std::int64_t element) {
  if (to_stride == element && from_stride == element) {
    std::memcpy(to, from, std::size_t(count * element));
    return;
  }
  switch (element) {
    case 1:
      return copy_each<1>(to, to_stride, from, from_stride, count);
    case 2:
      return copy_each<2>(to, to_stride, from, from_stride, count);
    case 4:
      return copy_each<4>(to, to_stride, from, from_stride, count);
    case 8:
      return copy_each<8>(to, to_stride, from, from_stride, count);
    default:
      return copy_each<16>(to, to_stride, from, from_stride, count);
  }
}

}  // namespace

std::vector<Axis> merged_axes(const TensorView& tensor) {
  const auto element = std::int64_t(size_of(tensor.dtype));
  if (tensor.strides.empty()) return {{std::int64_t(tensor.count()), element}};
  std::vector<Axis> axes;
  for (std::size_t d = tensor.shape.size(); d-- > 0;) {
    if (tensor.shape[d] == 1) continue;
    if (!axes.empty() && tensor.strides[d] == axes.back().stride * axes.back().extent) {
      axes.back().extent *= tensor.shape[d];
    } else {
      axes.push_back({tensor.shape[d], tensor.strides[d]});
    }
  }
  if (axes.empty()) axes.push_back({1, element});
  return axes;
}

bool is_dense(const TensorView& tensor) {
  const std::size_t element = size_of(tensor.dtype);
  const std::size_t alignment = is_complex(tensor.dtype) ? element / 2 : element;
  if ((reinterpret_cast<std::uintptr_t>(tensor.data) & (alignment - 1)) != 0) return false;
  auto expected = std::int64_t(element);
  for (std::size_t d = tensor.strides.size(); d-- > 0;) {
    if (tensor.shape[d] != 1 && tensor.strides[d] != expected) return false;
    expected *= tensor.shape[d];
  }
  return true;
}

void copy_from_strided(const TensorView& tensor, Range range, std::byte* dense) {
  const auto element = std::int64_t(size_of(tensor.dtype));
  for_each_row(tensor, range, [&](const std::byte* row, std::int64_t stride, std::int64_t count) {
    copy_row(dense, element, row, stride, count, element);
    dense += count * element;
  });
}

void copy_to_strided(const TensorView& tensor, Range range, const std::byte* dense) {
  const auto element = std::int64_t(size_of(tensor.dtype));
  for_each_row(tensor, range, [&](std::byte* row, std::int64_t stride, std::int64_t count) {
    copy_row(row, stride, dense, element, count, element);
    dense += count * element;
  });
}

}  // namespace ringfuse
