#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace ringfuse {

// A 64-bit hash that every rank computes alike, which `std::hash` does not promise. Ranks add
// these up to compare sets, so each input bit has to reach every output bit.
class Hash {
 public:
  constexpr Hash& add(std::uint64_t word) {
    state_ = scramble(state_ ^ word);
    return *this;
  }

  Hash& add(std::string_view text) {
    add(text.size());
    for (std::size_t at = 0; at < text.size(); at += sizeof(std::uint64_t)) {
      std::uint64_t word = 0;
      std::memcpy(&word, text.data() + at, std::min(sizeof word, text.size() - at));
      add(word);
    }
    return *this;
  }

  [[nodiscard]] constexpr std::uint64_t value() const { return state_; }

 private:
  // The SplitMix64 output function: a bijection.
  static constexpr std::uint64_t scramble(std::uint64_t x) {
    x += 0x9e3779b97f4a7c15;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
  }

  std::uint64_t state_ = 0x52696e6766757365;
};

}  // namespace ringfuse
