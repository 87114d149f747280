#pragma once

#include <cstddef>
#include <cstdint>

#include "core/host_device.h"
#include "ringfuse/tensor.h"

namespace ringfuse::cuda {

inline constexpr std::uint32_t kThreadsPerBlock = 256;
// What every CUDA release lets a kernel take as arguments.
inline constexpr std::size_t kArgumentBytes = 4096;

// What happens to each scalar between a tensor and the fusion buffer. Both dtypes are floats, or
// both are integers.
struct Conversion {
  DType tensor;
  DType wire;
  bool packs;  // From the tensor to the buffer, rather than back.
  // A 64-bit integer travels as two words, its halves, so that their sums cannot overflow.
  bool halves = false;
  int divisor = 1;  // Of an integer, before `scale`.
  double scale = 1;
  std::uint64_t identity = 0;  // The bits that are packed for a tensor with no data.
};

// One launch's work. It is the kernel's argument, so it needs no copy of its own to the GPU.
// An `Entry` has `end_block`: its blocks follow those of the entry before.
template <class Entry>
struct CopyTable {
  static constexpr std::uint32_t kCapacity = (kArgumentBytes - 48) / sizeof(Entry);

  [[nodiscard]] RINGFUSE_HOST_DEVICE std::uint32_t blocks_before(std::uint32_t entry) const {
    return entry == 0 ? 0 : entries[entry - 1].end_block;
  }
  [[nodiscard]] std::uint32_t blocks() const { return blocks_before(size); }

  [[nodiscard]] RINGFUSE_HOST_DEVICE std::uint32_t entry_of(std::uint32_t block) const {
    std::uint32_t low = 0;
    for (std::uint32_t high = size - 1; low < high;) {
      const std::uint32_t middle = (low + high) / 2;
      if (block < entries[middle].end_block) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }

  Conversion conversion;
  std::byte* buffer;
  std::uint32_t size;
  Entry entries[kCapacity];
};

}  // namespace ringfuse::cuda
