#pragma once

// Packs and unpacks what the dense kernel cannot: strided tensors, integers that are widened or
// scaled, and the missing tensors of a rank that has joined.

#include <limits>

#include "core/dtype.h"
#include "cuda/kernels/copy_table.h"
#include "cuda/kernels/scalars.h"

namespace ringfuse::cuda {

inline constexpr int kMostAxes = 8;
inline constexpr std::uint32_t kGeneralScalarsPerBlock = 4 * kThreadsPerBlock;

struct GeneralEntry {
  // In bytes, of the tensor's scalar `index` in row-major order.
  [[nodiscard]] RINGFUSE_HOST_DEVICE std::int64_t offset_of(std::uint64_t index) const {
    std::int64_t offset = 0;
    for (int axis = 0; axis + 1 < axes; ++axis) {
      // A GPU divides 32-bit numbers several times as fast.
      const std::uint64_t outer = (index | extents[axis]) >> 32 == 0
                                      ? std::uint32_t(index) / std::uint32_t(extents[axis])
                                      : index / extents[axis];
      offset += std::int64_t(index - outer * extents[axis]) * strides[axis];
      index = outer;
    }
    return offset + std::int64_t(index) * strides[axes - 1];
  }

  std::byte* tensor;
  std::uint64_t first;     // The tensor's scalar that is at `position`.
  std::uint32_t position;  // In the buffer, in scalars.
  std::uint32_t count;
  std::uint32_t end_block;
  int axes;  // Innermost first.
  std::uint64_t extents[kMostAxes];
  std::int64_t strides[kMostAxes];
};

using GeneralCopy = CopyTable<GeneralEntry>;
static_assert(sizeof(GeneralCopy) <= kArgumentBytes);

__extension__ using Int128 = __int128;

template <class T>
RINGFUSE_HOST_DEVICE T saturated(double value) {
  using Limits = std::numeric_limits<T>;
  if (value >= double(Limits::max())) return Limits::max();
  return value <= double(Limits::min()) ? Limits::min() : T(value);
}

// NOLINTBEGIN(bugprone-signed-char-misuse): an int8 is a number, and keeps its sign
template <class T>
RINGFUSE_HOST_DEVICE void pack_integer(const Conversion& conversion, T value, std::byte* buffer,
                                       std::size_t at) {
  if (conversion.scale != 1) value = saturated<T>(double(value) * conversion.scale);
  if (conversion.halves) {
    auto* words = reinterpret_cast<std::int64_t*>(buffer) + 2 * at;
    words[0] = std::int64_t(std::uint32_t(value));
    words[1] = std::int64_t(Int128(value) >> 32);
    return;
  }
  visit_integer(conversion.wire, [&](auto wire) {
    reinterpret_cast<decltype(wire)*>(buffer)[at] = decltype(wire)(value);
  });
}

template <class T, class Total>
RINGFUSE_HOST_DEVICE T divided(const Conversion& conversion, Total total) {
  if (conversion.divisor == 1) total = T(total);  // A sum wraps in the tensor's own width.
  if (conversion.scale != 1)
    return saturated<T>(double(total) / conversion.divisor * conversion.scale);
  return T(conversion.divisor == 1 ? total : total / Total(conversion.divisor));
}

template <class T>
RINGFUSE_HOST_DEVICE T unpack_integer(const Conversion& conversion, const std::byte* buffer,
                                      std::size_t at) {
  if constexpr (sizeof(T) == 8) {
    if (!conversion.halves) return divided<T>(conversion, reinterpret_cast<const T*>(buffer)[at]);
    const auto* words = reinterpret_cast<const std::int64_t*>(buffer) + 2 * at;
    return divided<T>(conversion, Int128(words[1]) * (Int128{1} << 32) + words[0]);
  } else {
    std::int64_t total = 0;
    visit_integer(conversion.wire, [&](auto wire) {
      total = std::int64_t(reinterpret_cast<const decltype(wire)*>(buffer)[at]);
    });
    return divided<T>(conversion, total);
  }
}
// NOLINTEND(bugprone-signed-char-misuse)

RINGFUSE_HOST_DEVICE void convert_scalar(const Conversion& conversion, std::byte* scalar,
                                         std::byte* buffer, std::size_t at) {
  if (is_integer(conversion.tensor)) {
    return visit_integer(conversion.tensor, [&](auto type) {
      auto& value = *reinterpret_cast<decltype(type)*>(scalar);
      if (conversion.packs) return pack_integer(conversion, value, buffer, at);
      value = unpack_integer<decltype(type)>(conversion, buffer, at);
    });
  }
  visit_float(conversion.tensor, [&]<class Tensor>(Tensor) {
    visit_float(conversion.wire, [&]<class Wire>(Wire) {
      Tensor& value = *reinterpret_cast<Tensor*>(scalar);
      Wire& slot = reinterpret_cast<Wire*>(buffer)[at];
      if (conversion.packs) {
        slot = scaled<Wire>(value, conversion.scale);
      } else {
        value = scaled<Tensor>(slot, conversion.scale);
      }
    });
  });
}

RINGFUSE_HOST_DEVICE void pack_identity(const Conversion& conversion, std::byte* buffer,
                                        std::size_t at) {
  const auto fill = [&](auto wire) {
    const std::size_t width = sizeof wire * (conversion.halves ? 2 : 1);
    for (std::size_t i = 0; i < width; ++i) {
      buffer[at * width + i] = std::byte(conversion.identity >> (i % 8 * 8));
    }
  };
  if (is_integer(conversion.wire)) return visit_integer(conversion.wire, fill);
  visit_float(conversion.wire, fill);
}

RINGFUSE_HOST_DEVICE void run_general_copy(const GeneralCopy& table, std::uint32_t block,
                                           std::uint32_t thread) {
  const std::uint32_t index = table.entry_of(block);
  const GeneralEntry& entry = table.entries[index];
  const std::uint32_t first = (block - table.blocks_before(index)) * kGeneralScalarsPerBlock;
  for (std::uint32_t i = first + thread; i < first + kGeneralScalarsPerBlock && i < entry.count;
       i += kThreadsPerBlock) {
    if (entry.tensor == nullptr) {
      pack_identity(table.conversion, table.buffer, entry.position + i);
    } else {
      convert_scalar(table.conversion, entry.tensor + entry.offset_of(entry.first + i),
                     table.buffer, entry.position + i);
    }
  }
}

}  // namespace ringfuse::cuda
