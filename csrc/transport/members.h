#pragma once

#include <set>
#include <span>
#include <stdexcept>

#include "core/text.h"

namespace ringfuse {

// Whether `members`, unless empty, can be a job that includes `rank`, one of a launcher's `size`.
inline void check_members(std::span<const int> members, int rank, int size) {
  std::set<int> seen;
  for (const int member : members) {
    if (member < 0 || member >= size) {
      throw std::invalid_argument(
          cat("comm lists rank ", member, ", but the launcher started ranks 0 to ", size - 1));
    }
    if (!seen.insert(member).second) {
      throw std::invalid_argument(cat("comm lists rank ", member, " twice"));
    }
  }
  if (!members.empty() && !seen.contains(rank)) {
    throw std::invalid_argument(
        cat("comm does not list rank ", rank, ", which is this one; only its members call init"));
  }
}

}  // namespace ringfuse
