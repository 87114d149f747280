#include "diagnostics/stalls.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "core/text.h"

namespace ringfuse {
namespace {

constexpr std::size_t kNamesPerRank = 6;

// `snapshot` is null if the rank gave none.
bool is_missing(int rank, const RankSnapshot* snapshot, const Stall& stall) {
  if (snapshot == nullptr) return true;
  const RankSnapshot::Set* set = stall.call.set_in(*snapshot);
  return !stall.transferring && !(set != nullptr && set->joined) &&
         !std::ranges::binary_search(stall.waiting, rank);
}

}  // namespace

std::vector<Stall> find_stalls(std::span<const RankSnapshot> snapshots) {
  std::map<int, const RankSnapshot*> by_rank;
  for (const RankSnapshot& snapshot : snapshots) by_rank[snapshot.rank] = &snapshot;
  std::map<Call, Stall> by_call;
  for (const auto& [rank, snapshot] : by_rank) {
    for (const RankSnapshot::Set& set : snapshot->sets) {
      for (const RankSnapshot::Wait& wait : set.waits) {
        const Call call{set.ranks, wait.operation};
        Stall& stall = by_call.try_emplace(call, Stall{call}).first->second;
        stall.waiting.push_back(rank);
        stall.seconds = std::max(stall.seconds, wait.seconds);
        stall.transferring |= wait.transferring;
        stall.peers = wait.peers;
      }
    }
  }
  std::vector<int> everyone(snapshots.empty() ? 0 : snapshots.front().size);
  std::iota(everyone.begin(), everyone.end(), 0);
  std::vector<Stall> stalls;
  for (auto& [call, stall] : by_call) {
    const std::vector<int>& members = call.set.empty() ? everyone : call.set;
    for (const int rank : members) {
      if (is_missing(rank, by_rank[rank], stall)) stall.missing.push_back(rank);
    }
    // Unlike a collective, a message gains nothing from others that wait for the same.
    if (call.is_message() && !stall.transferring) {
      if (!stall.peers.empty()) stall.missing = stall.peers;
      if (stall.missing.empty()) stall.missing = members;
    }
    stalls.push_back(std::move(stall));
  }
  return stalls;
}

std::vector<Stall> confirm_stalls(std::span<const Stall> earlier, std::vector<Stall> later) {
  for (Stall& stall : later) {
    const auto before = std::ranges::lower_bound(earlier, stall.call, {}, &Stall::call);
    const bool was_there = before != earlier.end() && before->call == stall.call;
    std::erase_if(stall.missing, [&](int rank) {
      return !was_there || !std::ranges::binary_search(before->missing, rank);
    });
  }
  std::erase_if(later, [](const Stall& each) { return each.transferring || each.missing.empty(); });
  std::ranges::stable_sort(later, std::greater(), &Stall::seconds);
  return later;
}

std::string headline_of(const Stall& stall) {
  return cat(stall.call.label, " has waited ", std::int64_t(stall.seconds), " s for ",
             format_ranks(stall.missing));
}

std::string list_missing_ranks(std::span<const Stall> stalls, double seconds, bool ending) {
  std::map<int, std::set<std::string_view>> lacked;
  for (const Stall& stall : stalls) {
    if (stall.seconds < seconds) continue;
    for (const int rank : stall.missing) lacked[rank].insert(stall.call.label);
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
