#include "diagnostics/stalls.h"

#include <algorithm>
#include <set>

#include "core/text.h"

namespace ringfuse {
namespace {

constexpr std::size_t kNamesPerRank = 6;

void keep_common(std::vector<int>& ranks, const std::vector<int>& others) {
  std::erase_if(ranks,
                [&](int rank) { return !std::binary_search(others.begin(), others.end(), rank); });
}

}  // namespace

Stalls::Stalls(std::span<const std::optional<Standing>> standings, std::span<const int> job_ranks) {
  std::map<std::uint64_t, std::vector<bool>> submitted;
  for (std::size_t rank = 0; rank < standings.size(); ++rank) {
    const std::optional<Standing>& standing = standings[rank];
    if (!standing) {
      silent_.push_back(job_ranks[rank]);
      continue;
    }
    for (const Standing::Item& item : standing->items) {
      Stall& stall = by_key_[item.key];
      stall.label = item.label;
      stall.waited = std::max(stall.waited, item.waited);
      submitted.try_emplace(item.key, standings.size()).first->second[rank] = true;
    }
  }
  for (const auto& [key, has_it] : submitted) {
    std::vector<int>& missing = by_key_[key].missing;
    for (std::size_t rank = 0; rank < standings.size(); ++rank) {
      const std::optional<Standing>& standing = standings[rank];
      if (!has_it[rank] && !(standing && standing->joined)) missing.push_back(job_ranks[rank]);
    }
    if (missing.empty()) by_key_.erase(key);
  }
}

void Stalls::confirm(const Stalls& earlier) {
  keep_common(silent_, earlier.silent_);
  for (auto& [key, stall] : by_key_) {
    const auto before = earlier.by_key_.find(key);
    keep_common(stall.missing,
                before == earlier.by_key_.end() ? std::vector<int>() : before->second.missing);
  }
  std::erase_if(by_key_, [](const auto& entry) { return entry.second.missing.empty(); });
}

const Stalls::Stall& Stalls::longest() const {
  const auto shorter = [](const auto& a, const auto& b) {
    return a.second.waited < b.second.waited;
  };
  return std::max_element(by_key_.begin(), by_key_.end(), shorter)->second;
}

Duration Stalls::longest_wait() const { return by_key_.empty() ? Duration() : longest().waited; }

std::string Stalls::headline() const {
  const Stall& stall = longest();
  return cat(stall.label, " has waited ", whole_seconds(stall.waited), " s for ",
             format_ranks(stall.missing));
}

std::string Stalls::missing_ranks(Duration at_least, bool ending) const {
  std::map<int, std::set<std::string_view>> lacked;
  for (const auto& [key, stall] : by_key_) {
    if (stall.waited < at_least) continue;
    for (const int rank : stall.missing) lacked[rank].insert(stall.label);
  }
  std::string text = "Missing ranks:";
  for (const auto& [rank, labels] : lacked) {
    text += cat('\n', rank, ending ? "!" : "", ": [");
    auto label = labels.begin();
    for (std::size_t shown = 0; shown < kNamesPerRank && label != labels.end(); ++shown) {
      text += cat(shown == 0 ? "" : ", ", *label++);
    }
    text += label == labels.end() ? "]" : ", ...]";
  }
  return text;
}

}  // namespace ringfuse
