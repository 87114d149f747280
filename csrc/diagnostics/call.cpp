#include "diagnostics/call.h"

#include <algorithm>

#include "core/text.h"

namespace ringfuse {
namespace {

constexpr std::size_t kMostRanksSpelled = 6;
constexpr std::string_view kUnnamed = "noname.";

}  // namespace

std::string spoken(std::span<const int> ranks) {
  if (ranks.size() == 1 || ranks.size() > kMostRanksSpelled) return format_ranks(ranks);
  std::string text = cat("ranks ", ranks[0]);
  for (std::size_t i = 1; i < ranks.size(); ++i) {
    text += cat(i + 1 < ranks.size() ? ", " : " and ", ranks[i]);
  }
  return text;
}

bool Call::has_name() const { return !name().starts_with(kUnnamed); }

std::string Call::phrase() const {
  return (has_name() ? cat(kind(), " `", name(), '`')
                     : cat("unnamed ", kind(), ' ', name().substr(kUnnamed.size()))) +
         (set.empty() ? "" : " in the process set of " + spoken(set));
}

const RankSnapshot::Set* Call::set_in(const RankSnapshot& snapshot) const {
  const auto found = std::ranges::find(snapshot.sets, set, &RankSnapshot::Set::ranks);
  return found == snapshot.sets.end() ? nullptr : &*found;
}

}  // namespace ringfuse
