#include "core/text.h"

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <vector>

namespace ringfuse {

std::string format_shape(std::span<const std::int64_t> shape) {
  std::string text = "[";
  for (const std::int64_t extent : shape) {
    if (text.size() > 1) text += ", ";
    text += std::to_string(extent);
  }
  return text + "]";
}

std::string format_ranks(std::span<const int> ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0; first < ranks.size();) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += cat(first == 0 ? "" : ", ", ranks[first]);
    if (last > first) text += cat('-', ranks[last]);
    first = last + 1;
  }
  return text;
}

std::string format_disagreement(std::span<const std::string> values, std::span<const int> ranks) {
  std::vector<std::pair<std::string_view, std::vector<int>>> camps;
  for (std::size_t i = 0; i < values.size(); ++i) {
    auto camp = std::find_if(camps.begin(), camps.end(),
                             [&](const auto& known) { return known.first == values[i]; });
    if (camp == camps.end()) camp = camps.insert(camps.end(), {values[i], {}});
    camp->second.push_back(ranks[i]);
  }
  std::string text;
  if (camps.size() < 2) return text;
  for (const auto& [value, members] : camps) {
    text += cat(text.empty() ? "" : "; ", format_ranks(members),
                members.size() == 1 ? " has " : " have ", value);
  }
  return text;
}

std::string with_errno(std::string_view what) {
  const int code = errno;
  return cat(
      what, ": ", std::generic_category().message(code),
      code == EMFILE ? " (`ulimit -n` sets the limit, and each process set takes some)" : "");
}

}  // namespace ringfuse
