#include "diagnostics/divergence.h"

#include <algorithm>

#include "core/text.h"
#include "diagnostics/flight_recorder.h"

namespace ringfuse {
namespace {

using Condition = RankSnapshot::Outlook::Condition;

// As in `RankSnapshot::Outlook`: a program's source does not show the number of an unnamed call.
std::string spelling_of(const Call& call) {
  return call.has_name() ? call.name() : call.kind() + "()";
}

std::string quoted(const Call& call) { return cat('`', spelling_of(call), '`'); }

auto times_ahead(const Side& side, const Call& call) {
  return std::ranges::count(side.snapshot.outlook.upcoming, spelling_of(call));
}

bool has_made(const Side& side, const Call& call) {
  const RankSnapshot::Set* set = call.set_in(side.snapshot);
  return set != nullptr && std::ranges::any_of(set->recent, [&](std::string_view label) {
           if (!label.ends_with(FlightRecorder::kCutShort)) return label == call.label;
           label.remove_suffix(FlightRecorder::kCutShort.size());
           return call.label.starts_with(label);
         });
}

// Whether `side` has the rest of the other's names before it, and no others.
bool is_ahead(const Side& side, const Side& other) {
  const auto& names = other.snapshot.outlook.upcoming;
  const auto own = std::ranges::find(names, spelling_of(side.call));
  return own != names.end() &&
         std::ranges::equal(std::span(own + 1, names.end()), side.snapshot.outlook.upcoming);
}

bool is_loop(const Condition& condition) { return condition.branch == "loop"; }

// The innermost one that holds for `side` alone. A branch is a likelier cause than a loop.
const Condition* own_condition(const Side& side, const Side& other) {
  const Condition* found = nullptr;
  for (const Condition& each : side.snapshot.outlook.conditions) {
    if (std::ranges::count(other.snapshot.outlook.conditions, each) > 0) continue;
    if (!is_loop(each)) return &each;
    if (found == nullptr) found = &each;
  }
  return found;
}

// Each way of explaining gives nothing if its evidence is not there.
class Divergence {
 public:
  Divergence(const Side& usual, const Side& odd)
      : usual_(usual),
        odd_(odd),
        usual_rank_(usual.snapshot.rank),
        odd_rank_(odd.snapshot.rank),
        alike_(odd.call.kind() == usual.call.kind() && odd.call.set == usual.call.set &&
               odd.call.has_name() && usual.call.has_name()) {}

  [[nodiscard]] std::string by_source() const {
    if (!usual_.snapshot.outlook.read || !odd_.snapshot.outlook.read) return {};
    // Each would make both calls, and as often as the other.
    if (times_ahead(odd_, usual_.call) == times_ahead(usual_, usual_.call) + 1 &&
        times_ahead(usual_, odd_.call) == times_ahead(odd_, odd_.call) + 1) {
      return cat("The order differs: rank ", usual_rank_, " comes to ", quoted(odd_.call),
                 " later, and rank ", odd_rank_, " to ", quoted(usual_.call));
    }
    return usual_.snapshot.stack == odd_.snapshot.stack ? by_passes() : by_conditions();
  }

  [[nodiscard]] std::string by_history() const {
    if (!alike_ || has_made(usual_, odd_.call)) {
      return cat("Rank ", odd_rank_, " skipped a call, or makes its calls in another order");
    }
    if (has_made(odd_, usual_.call)) {
      return cat("Rank ", usual_rank_, " has not used ", quoted(odd_.call),
                 " lately, so the names differ, or a call is skipped");
    }
    return cat("Rank ", odd_rank_, " skipped a call, or its calls differ in their names or order");
  }

 private:
  // Both stand at one line.
  [[nodiscard]] std::string by_passes() const {
    const RankSnapshot::Outlook& usual = usual_.snapshot.outlook;
    const RankSnapshot::Outlook& odd = odd_.snapshot.outlook;
    if (!alike_ || !usual.knows_passes || !odd.knows_passes) return {};
    const std::string& place = odd_.snapshot.place;
    if (usual.upcoming == odd.upcoming) return "The names differ: both calls come from " + place;
    const std::string where = " in the loop around " + place;
    if (is_ahead(odd_, usual_))
      return cat("Rank ", odd_rank_, " skipped ", quoted(usual_.call), where);
    if (is_ahead(usual_, odd_))
      return cat("Rank ", odd_rank_, " makes the extra call ", quoted(odd_.call), where);
    return {};
  }

  [[nodiscard]] std::string by_conditions() const {
    const Condition* usual = own_condition(usual_, odd_);
    const Condition* odd = own_condition(odd_, usual_);
    if (usual == nullptr && odd == nullptr) return {};
    if (usual != nullptr && odd != nullptr && is_loop(*usual) == is_loop(*odd)) {
      if (usual->place == odd->place) {
        return cat("The ranks take different branches at ", odd->place);
      }
      return cat(is_loop(*odd) ? "One of the loops at " : "One of the conditions at ", usual->place,
                 " and ", odd->place, " differs between the ranks");
    }
    if (usual != nullptr && !is_loop(*usual)) {
      return cat("Rank ", odd_rank_, " skipped ", quoted(usual_.call),
                 ", which stands under the condition at ", usual->place);
    }
    if (odd == nullptr)
      return cat("Rank ", odd_rank_, " made fewer passes of the loop at ", usual->place);
    if (is_loop(*odd))
      return cat("Rank ", odd_rank_, " makes more passes of the loop at ", odd->place);
    return cat("Rank ", odd_rank_, " makes the extra call ", quoted(odd_.call),
               ", which stands under the condition at ", odd->place);
  }

  const Side& usual_;
  const Side& odd_;
  int usual_rank_;
  int odd_rank_;
  bool alike_;
};

}  // namespace

std::string explain_divergence(const Side& usual, const Side& odd) {
  const Divergence divergence(usual, odd);
  const std::string found = divergence.by_source();
  return found.empty() ? divergence.by_history() : found;
}

}  // namespace ringfuse
