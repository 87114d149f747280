#pragma once

// Packs and unpacks dense tensors at the speed of memory: plain copies, and scaled floats.

#include "core/dtype.h"
#include "cuda/kernels/copy_table.h"
#include "cuda/kernels/scalars.h"

namespace ringfuse::cuda {

inline constexpr std::uint32_t kVectorBytes = 16;
// A thread starts this many loads before it waits for the first.
inline constexpr std::uint32_t kVectorsPerThread = 4;

struct DenseEntry {
  std::byte* tensor;
  std::uint32_t position;  // In the buffer, in scalars. It is a multiple of `kVectorBytes`.
  std::uint32_t count;
  std::uint32_t end_block;
};

using DenseCopy = CopyTable<DenseEntry>;
static_assert(sizeof(DenseCopy) <= kArgumentBytes);

inline bool copies_bits(const Conversion& conversion) {
  return conversion.tensor == conversion.wire && conversion.scale == 1 && conversion.divisor == 1 &&
         !conversion.halves;
}

inline bool has_dense_kernel(const Conversion& conversion) {
  return copies_bits(conversion) || is_real_float(conversion.tensor);
}

// `widest` is the size of the larger of the two scalars.
RINGFUSE_HOST_DEVICE constexpr std::uint32_t dense_scalars_per_block(std::size_t widest) {
  return kThreadsPerBlock * kVectorsPerThread * kVectorBytes / std::uint32_t(widest);
}

// Calls `visit(From{}, To{})`, for no more pairs than can occur.
template <class Visit>
void visit_dense_types(const Conversion& conversion, Visit visit) {
  if (copies_bits(conversion)) {
    return visit_integer(unsigned_of_size(size_of(conversion.wire)), [&](auto bits) {
      if constexpr (std::is_unsigned_v<decltype(bits)>) visit(bits, bits);
    });
  }
  visit_float(conversion.packs ? conversion.tensor : conversion.wire, [&]<class From>(From) {
    visit_float(conversion.packs ? conversion.wire : conversion.tensor, [&]<class To>(To) {
      if constexpr (std::is_same_v<From, To> || (sizeof(From) == 2) != (sizeof(To) == 2)) {
        visit(From{}, To{});
      }
    });
  });
}

template <class T, std::uint32_t kLanes>
struct __attribute__((may_alias, aligned(sizeof(T) * kLanes))) Vector {
  T lanes[kLanes];
};

// One thread's share of the first `vectors` vectors.
template <std::uint32_t kLanes, class From, class To>
RINGFUSE_HOST_DEVICE void copy_vectors(const From* from, To* to, std::uint32_t vectors,
                                       std::uint32_t thread, double scale) {
  Vector<From, kLanes> loaded[kVectorsPerThread] = {};
  for (std::uint32_t i = 0; i < kVectorsPerThread; ++i) {
    const std::uint32_t at = i * kThreadsPerBlock + thread;
    if (at < vectors) loaded[i] = reinterpret_cast<const Vector<From, kLanes>*>(from)[at];
  }
  for (std::uint32_t i = 0; i < kVectorsPerThread; ++i) {
    const std::uint32_t at = i * kThreadsPerBlock + thread;
    if (at >= vectors) continue;
    Vector<To, kLanes> converted = {};
    for (std::uint32_t lane = 0; lane < kLanes; ++lane) {
      converted.lanes[lane] = scaled<To>(loaded[i].lanes[lane], scale);
    }
    reinterpret_cast<Vector<To, kLanes>*>(to)[at] = converted;
  }
}

template <class From, class To>
RINGFUSE_HOST_DEVICE void run_dense_copy(const DenseCopy& table, std::uint32_t block,
                                         std::uint32_t thread) {
  constexpr std::size_t kWidest = sizeof(From) < sizeof(To) ? sizeof(To) : sizeof(From);
  constexpr std::uint32_t kLanes = kVectorBytes / kWidest;
  constexpr std::uint32_t kPerBlock = dense_scalars_per_block(kWidest);

  const std::uint32_t index = table.entry_of(block);
  const DenseEntry& entry = table.entries[index];
  const std::uint32_t first = (block - table.blocks_before(index)) * kPerBlock;
  const std::uint32_t count = entry.count - first < kPerBlock ? entry.count - first : kPerBlock;
  const bool packs = table.conversion.packs;
  const From* from = (packs ? reinterpret_cast<From*>(entry.tensor)
                            : reinterpret_cast<From*>(table.buffer) + entry.position) +
                     first;
  To* to = (packs ? reinterpret_cast<To*>(table.buffer) + entry.position
                  : reinterpret_cast<To*>(entry.tensor)) +
           first;

  const double scale = table.conversion.scale;
  std::uint32_t done = 0;
  // The buffer may be another tensor, for a scale that goes past the fusion buffer.
  const auto addresses = std::uintptr_t(entry.tensor) | std::uintptr_t(table.buffer);
  if (addresses % kVectorBytes == 0) {
    copy_vectors<kLanes>(from, to, count / kLanes, thread, scale);
    done = count / kLanes * kLanes;
  }
  for (; done < count; done += kThreadsPerBlock * kVectorsPerThread) {
    copy_vectors<1>(from + done, to + done, count - done, thread, scale);
  }
}

}  // namespace ringfuse::cuda
