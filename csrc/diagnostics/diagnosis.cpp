#include "diagnostics/diagnosis.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <tuple>
#include <utility>

#include "core/text.h"
#include "diagnostics/stalls.h"

namespace ringfuse {
namespace {

constexpr std::size_t kMostClauses = 4;
constexpr std::size_t kLatestShown = 4;
// Ranks that are busy with many operations differ all the time, but not for this long.
constexpr double kSecondsOfADeadlock = 0.25;

// What follows "rank 2", and what follows "ranks 2 and 3".
using Predicate = std::pair<std::string, std::string>;

// Where a rank waits, and what led it there. Beside another's, it shows where their calls part.
std::string side_of(const RankSnapshot& snapshot, const Call& call) {
  std::string text = cat(snapshot.rank, snapshot.place.empty() ? "" : " is at ", snapshot.place,
                         snapshot.place.empty() ? "" : ", and", " last submitted ");
  const std::span<const std::string> recent = call.set_in(snapshot)->recent;
  const char* separator = "";
  for (const std::string& label : recent.last(std::min(recent.size(), kLatestShown))) {
    text += std::exchange(separator, ", ") + label;
  }
  return text;
}

class Diagnosis {
 public:
  Diagnosis(std::span<const RankSnapshot> snapshots, Duration at_least)
      : everyone_(snapshots.front().size) {
    std::iota(everyone_.begin(), everyone_.end(), 0);
    for (const RankSnapshot& snapshot : snapshots) {
      snapshots_[snapshot.rank] = &snapshot;
      linked_.insert(snapshot.neighbours.begin(), snapshot.neighbours.end());
      stopped_.insert(snapshot.stopped_neighbours.begin(), snapshot.stopped_neighbours.end());
      if (ending_.empty()) ending_ = snapshot.ending;
    }
    stalls_ = find_stalls(snapshots);
    std::erase_if(stalls_,
                  [&](const Stall& stall) { return stall.seconds < in_seconds(at_least); });
    find_blocked_ranks();
  }

  [[nodiscard]] std::string text() const {
    if (!ending_.empty()) return "the job failed: " + ending_and_stall();
    return stalls_.empty() ? "no rank waits for another" + silence() : stall();
  }

  [[nodiscard]] std::string ending_and_stall() const {
    return stalls_.empty() ? ending_ : cat(ending_, ". At that moment: ", stall());
  }

 private:
  void find_blocked_ranks() {
    std::ranges::stable_sort(stalls_, std::greater(), [](const Stall& stall) {
      return std::tuple(stall.waiting.size(), -stall.waiting.front());
    });
    for (const Stall& stall : stalls_) {
      for (const int rank : stall.waiting) {
        if (stall.transferring || !stall.missing.empty()) blocked_by_.try_emplace(rank, &stall);
      }
    }
  }

  // Where waits form a chain, the one at its end: it lacks a rank that itself waits for nothing.
  [[nodiscard]] const Stall& root() const {
    return *std::ranges::max_element(stalls_, {}, [&](const Stall& stall) {
      const auto is_free = [&](int rank) { return !blocked_by_.contains(rank); };
      return std::tuple(std::ranges::any_of(stall.missing, is_free), !stall.missing.empty(),
                        stall.transferring);
    });
  }

  [[nodiscard]] std::string stall() const {
    const Stall& stall = root();
    const bool one = stall.waiting.size() == 1;
    const char* verb = one ? " waits for " : " wait for ";
    if (stall.transferring) verb = one ? " is in the transfer of " : " are in the transfer of ";
    const std::string text = spoken(stall.waiting) + verb + stall.call.phrase();
    if (stall.missing.empty()) {
      const bool goes_on = !stall.transferring && ending_.empty();
      return goes_on ? text + ", which no rank lacks, so nothing is stuck" : text;
    }
    return text + clauses(stall.missing, &stall) + sides(stall);
  }

  [[nodiscard]] std::string silence() const {
    std::vector<int> silent = everyone_;
    std::erase_if(silent, [&](int rank) { return snapshots_.contains(rank); });
    return clauses(silent, nullptr);
  }

  // Ranks that do the same share a clause.
  [[nodiscard]] std::string clauses(const std::vector<int>& ranks, const Stall* stall) const {
    std::vector<std::pair<Predicate, std::vector<int>>> camps;
    for (const int rank : ranks) {
      const Predicate predicate =
          snapshots_.contains(rank) ? activity_of(*snapshots_.at(rank), *stall) : absence_of(rank);
      auto camp = std::ranges::find(camps, predicate, &decltype(camps)::value_type::first);
      if (camp == camps.end()) camp = camps.insert(camp, {predicate, {}});
      camp->second.push_back(rank);
    }
    std::string text;
    for (const auto& [predicate, members] :
         std::span(camps).first(std::min(camps.size(), kMostClauses))) {
      text +=
          cat("; ", spoken(members), ' ', members.size() == 1 ? predicate.first : predicate.second);
    }
    return camps.size() > kMostClauses ? text + "; and so on" : text;
  }

  [[nodiscard]] Predicate absence_of(int rank) const {
    if (stopped_.contains(rank)) {
      return {"is stopped, and goes on if its process gets SIGCONT",
              "are stopped, and go on if their processes get SIGCONT"};
    }
    if (!ending_.empty()) return {"sent no state", "sent no state"};
    if (linked_.contains(rank)) {
      return {"does not answer, so it is frozen or cut off",
              "do not answer, so they are frozen or cut off"};
    }
    const std::string behind = "can be asked only through a rank that does not answer";
    return {behind, behind};
  }

  [[nodiscard]] Predicate activity_of(const RankSnapshot& snapshot, const Stall& stall) const {
    if (blocked_by_.contains(snapshot.rank)) {
      const Stall& own = *blocked_by_.at(snapshot.rank);
      const Call& call = own.call;
      if (own.transferring) {
        const std::string where = " still in the transfer of " + call.phrase();
        return {"is" + where, "are" + where};
      }
      const bool alike =
          call.has_name() && call.kind() == stall.call.kind() && call.set == stall.call.set;
      const std::string instead =
          cat("submitted ", alike ? cat('`', call.name(), '`') : call.phrase(), " instead");
      return {instead, instead};
    }
    if (snapshot.left) return {"left without submitting it", "left without submitting it"};
    std::string busy;
    if (!snapshot.place.empty()) busy = " busy at " + snapshot.place;
    if (snapshot.interpreter_busy) busy = " busy in native code that holds the GIL";
    if (busy.empty()) return {"has not submitted it", "have not submitted it"};
    return {"has not submitted it, and is" + busy, "have not submitted it, and are" + busy};
  }

  [[nodiscard]] std::string sides(const Stall& stall) const {
    const auto rank = std::ranges::find_if(stall.missing, [&](int each) {
      return blocked_by_.contains(each) && !blocked_by_.at(each)->transferring;
    });
    if (rank == stall.missing.end() || stall.seconds < kSecondsOfADeadlock) return {};
    return cat(". Rank ", side_of(*snapshots_.at(stall.waiting.front()), stall.call), "; rank ",
               side_of(*snapshots_.at(*rank), blocked_by_.at(*rank)->call));
  }

  std::vector<int> everyone_;
  std::map<int, const RankSnapshot*> snapshots_;
  std::set<int> linked_;  // To a rank that answered.
  std::set<int> stopped_;
  std::string ending_;
  std::vector<Stall> stalls_;  // Those with the most ranks first.
  std::map<int, const Stall*> blocked_by_;
};

}  // namespace

std::string diagnose(std::span<const RankSnapshot> snapshots, Duration at_least) {
  return snapshots.empty() ? "no rank answers" : Diagnosis(snapshots, at_least).text();
}

std::string diagnose_ending(std::span<const RankSnapshot> snapshots) {
  return Diagnosis(snapshots, {}).ending_and_stall();
}

}  // namespace ringfuse
