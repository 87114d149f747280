#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace ringfuse {

// Random bytes that only the job knows.
using Secret = std::array<std::uint64_t, 2>;
Secret make_secret();

// SipHash-2-4 with 128 bits of output: only a holder of `key` can compute it, and it tells nothing
// of `key`.
Secret sign(const Secret& key, std::span<const std::byte> message);

// New for each `salt`, and out of reach of one who has read that but lacks `shared`.
inline Secret derive(std::string_view shared, const Secret& salt) {
  return sign(sign({}, std::as_bytes(std::span(shared))), std::as_bytes(std::span(salt)));
}

// Takes the same time wherever the two differ.
inline bool matches(const Secret& a, const Secret& b) {
  return ((a[0] ^ b[0]) | (a[1] ^ b[1])) == 0;
}

}  // namespace ringfuse
