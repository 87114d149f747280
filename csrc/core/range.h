#pragma once

#include <algorithm>
#include <cstddef>
#include <iterator>

namespace ringfuse {

constexpr std::size_t divide_up(std::size_t value, std::size_t divisor) {
  return (value + divisor - 1) / divisor;
}

// A run of elements.
struct Range {
  std::size_t begin = 0;
  std::size_t count = 0;

  [[nodiscard]] constexpr std::size_t end() const { return begin + count; }
  [[nodiscard]] constexpr bool empty() const { return count == 0; }

  // The `index`th run of `length` elements, cut short or empty past the end.
  [[nodiscard]] constexpr Range slice(std::size_t index, std::size_t length) const {
    const std::size_t offset = std::min(count, index * length);
    return {begin + offset, std::min(length, count - offset)};
  }

  // The runs of `length` elements that cover the range, for a range-based `for`.
  [[nodiscard]] constexpr auto slices(std::size_t length) const;

  // One of `parts` runs that cover the range. The first is the longest.
  [[nodiscard]] constexpr Range part(std::size_t index, std::size_t parts) const {
    return slice(index, divide_up(count, parts));
  }
};

class Slices {
 public:
  constexpr Slices(Range rest, std::size_t length) : rest_(rest), length_(length) {}

  [[nodiscard]] constexpr Slices begin() const { return *this; }
  [[nodiscard]] static constexpr std::default_sentinel_t end() { return {}; }
  constexpr bool operator==(std::default_sentinel_t /*end*/) const { return rest_.empty(); }
  constexpr Range operator*() const { return rest_.slice(0, length_); }
  constexpr void operator++() {
    const Range done = **this;
    rest_ = {done.end(), rest_.count - done.count};
  }

 private:
  Range rest_;
  std::size_t length_;
};

constexpr auto Range::slices(std::size_t length) const { return Slices(*this, length); }

}  // namespace ringfuse
