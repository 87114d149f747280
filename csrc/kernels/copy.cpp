#include "kernels/copy.h"

#include <cstdint>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/copy.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace ringfuse::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Byte = std::uint8_t;

constexpr std::size_t kAhead = 2048;

void copy_vectors(Byte* to, const Byte* from, std::size_t bytes) {
  const hn::ScalableTag<Byte> d;
  const std::size_t lanes = hn::Lanes(d);
  std::size_t at = 0;
  for (; at + 2 * lanes <= bytes; at += 2 * lanes) {
    const auto first = hn::LoadU(d, from + at);
    const auto second = hn::LoadU(d, from + at + lanes);
    hn::StoreU(first, d, to + at);
    hn::StoreU(second, d, to + at + lanes);
  }
  std::memcpy(to + at, from + at, bytes - at);
}

void rotate_vectors(Byte* window, Byte* out, const Byte* in, std::size_t bytes) {
  const hn::ScalableTag<Byte> d;
  const std::size_t lanes = hn::Lanes(d);
  std::size_t at = 0;
  for (; at + 2 * lanes <= bytes; at += 2 * lanes) {
    // The hardware's own prefetching stops at the end of each page.
    __builtin_prefetch(in + at + kAhead);
    __builtin_prefetch(in + at + kAhead + lanes);
    const auto leaving0 = hn::LoadU(d, window + at);
    const auto leaving1 = hn::LoadU(d, window + at + lanes);
    const auto coming0 = hn::LoadU(d, in + at);
    const auto coming1 = hn::LoadU(d, in + at + lanes);
    hn::StoreU(leaving0, d, out + at);
    hn::StoreU(leaving1, d, out + at + lanes);
    hn::StoreU(coming0, d, window + at);
    hn::StoreU(coming1, d, window + at + lanes);
  }
  std::memcpy(out + at, window + at, bytes - at);
  std::memcpy(window + at, in + at, bytes - at);
}

}  // namespace
}  // namespace ringfuse::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ringfuse {

constexpr std::size_t kLine = 64;

HWY_EXPORT(copy_vectors);
HWY_EXPORT(rotate_vectors);

void copy_bytes(std::byte* to, const std::byte* from, std::size_t bytes) {
  if (bytes == 0) return;
  const auto copy = HWY_DYNAMIC_DISPATCH(copy_vectors);
  copy(reinterpret_cast<std::uint8_t*>(to), reinterpret_cast<const std::uint8_t*>(from), bytes);
}

#if defined(__x86_64__)
[[gnu::target("prfchw")]]  // Older processors ignore it.
#endif
void claim_lines(const std::byte* data, std::size_t bytes) {
  for (std::size_t at = 0; at + kLine <= bytes; at += kLine) __builtin_prefetch(data + at, 1);
}

void hand_back_lines([[maybe_unused]] std::byte* data, [[maybe_unused]] std::size_t bytes) {
  // Not zero, which the low bytes of round numbers are: a second reader must get wrong results.
  [[maybe_unused]] constexpr std::byte kRubbish{0xa5};
#ifndef NDEBUG
  std::memset(data, int(kRubbish), bytes);  // So that the tests find one on any processor.
#elif defined(__x86_64__)
  if (!__builtin_cpu_is("amd")) return;
  for (std::size_t at = 0; at < bytes; at += kLine) data[at] = kRubbish;
#endif
}

void drain_and_refill(std::byte* window, std::byte* out, const std::byte* in, std::size_t bytes) {
  const auto rotate = HWY_DYNAMIC_DISPATCH(rotate_vectors);
  rotate(reinterpret_cast<std::uint8_t*>(window), reinterpret_cast<std::uint8_t*>(out),
         reinterpret_cast<const std::uint8_t*>(in), bytes);
}

}  // namespace ringfuse
#endif
