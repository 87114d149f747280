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

std::string format_disagreement(std::span<const std::string> values) {
  std::vector<std::vector<int>> camps;
  for (int rank = 0; rank < int(values.size()); ++rank) {
    auto camp = std::find_if(camps.begin(), camps.end(),
                             [&](const auto& ranks) { return values[ranks[0]] == values[rank]; });
    if (camp == camps.end()) camp = camps.emplace(camps.end());
    camp->push_back(rank);
  }
  std::string text;
  if (camps.size() < 2) return text;
  for (const auto& ranks : camps) {
    text += cat(text.empty() ? "" : "; ", format_ranks(ranks),
                ranks.size() == 1 ? " has " : " have ", values[ranks[0]]);
  }
  return text;
}

std::string with_errno(std::string_view what) {
  const std::string cause = std::generic_category().message(errno);
  return cat(what, ": ", cause);
}

}  // namespace ringfuse
