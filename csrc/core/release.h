#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <stdexcept>
#include <vector>

#include "core/text.h"

namespace ringfuse {

// What ranks tell each other first. Its size never changes, so any two releases can compare theirs.
struct Release {
  std::array<char, 32> name{RINGFUSE_VERSION};
};

inline void require_one_release(std::span<const Release> releases, std::span<const int> ranks) {
  std::vector<std::string> names;
  for (const auto& [name] : releases) {
    names.emplace_back(name.begin(), std::ranges::find(name, '\0'));
  }
  if (const std::string which = format_disagreement(names, ranks); !which.empty()) {
    throw std::invalid_argument("The version of Ringfuse must be the same on all ranks: " + which);
  }
}

}  // namespace ringfuse
