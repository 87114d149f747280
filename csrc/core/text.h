#pragma once

#include <cstdint>
#include <span>
#include <sstream>
#include <string>

namespace ringfuse {

template <class... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

// "[2, 3]"
std::string format_shape(std::span<const std::int64_t> shape);

// "rank 1", or "ranks 0, 2-5". The ranks are in ascending order.
std::string format_ranks(std::span<const int> ranks);

// "rank 0 has a; ranks 1-3 have b" for one value a rank, or "" if they are all equal.
std::string format_disagreement(std::span<const std::string> values, std::span<const int> ranks);

// What failed, followed by the text for `errno`.
std::string with_errno(std::string_view what);

}  // namespace ringfuse
