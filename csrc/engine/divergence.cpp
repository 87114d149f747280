#include "engine/divergence.h"

#include <algorithm>

#include "core/text.h"
#include "engine/flight_recorder.h"

namespace ringfuse {
namespace {

// As in `Account::upcoming`: a program's source does not show the number of an unnamed call.
std::string spelling_of(const Call& call) {
  return call.has_name() ? call.name() : call.kind() + "()";
}

std::string quoted(const Call& call) { return cat('`', spelling_of(call), '`'); }

bool comes_to(const Account& account, const Call& call) {
  return std::ranges::count(account.upcoming, spelling_of(call)) > 0;
}

bool is_record_of(std::string_view label, const Call& call) {
  if (!label.ends_with(FlightRecorder::kCutShort)) {
    const Call recorded{{}, std::string(label)};
    return recorded.kind() == call.kind() && spelling_of(recorded) == spelling_of(call);
  }
  label.remove_suffix(FlightRecorder::kCutShort.size());
  return call.label.starts_with(label);
}

std::span<const std::string> history_of(const Account& account, const Call& call) {
  const Account::Set* set = call.set_in(account);
  return set == nullptr ? std::span<const std::string>() : set->recent;
}

bool has_made(const Account& account, const Call& call) {
  return std::ranges::any_of(history_of(account, call),
                             [&](const auto& label) { return is_record_of(label, call); });
}

// Whether the loop of `side` is likely to start its next pass with `next`.
bool comes_round_to(const Side& side, const Call& next) {
  const auto history = history_of(side.account, side.call);
  for (std::size_t after = history.size(); after-- > 1;) {
    if (is_record_of(history[after - 1], side.call)) return is_record_of(history[after], next);
  }
  return has_made(side.account, next);
}

std::string by_source(const Side& usual, const Side& odd) {
  const int rank = odd.account.rank;
  const bool usual_follows = comes_to(usual.account, odd.call);
  const bool odd_follows = comes_to(odd.account, usual.call);
  if (usual_follows && odd_follows) {
    return cat("The order differs: by their source, rank ", usual.account.rank, " comes to ",
               quoted(odd.call), " later, and rank ", rank, " to ", quoted(usual.call));
  }
  if (usual_follows || (odd_follows && comes_round_to(usual, odd.call))) {
    return cat("Rank ", rank, " skipped ", quoted(usual.call), ": by its source, rank ",
               usual.account.rank, " comes to ", quoted(odd.call), " after that");
  }
  if (odd_follows) {
    return cat("Rank ", rank, " makes a call that rank ", usual.account.rank,
               " skips: by its source, it comes to ", quoted(usual.call), " after ",
               quoted(odd.call));
  }
  return {};
}

}  // namespace

std::string explain_divergence(const Side& usual, const Side& odd) {
  const bool sources_read = usual.account.source_read && odd.account.source_read;
  if (std::string found = sources_read ? by_source(usual, odd) : ""; !found.empty()) return found;

  const int rank = odd.account.rank;
  const bool alike = odd.call.kind() == usual.call.kind() && odd.call.set == usual.call.set &&
                     odd.call.has_name() && usual.call.has_name();
  if (!alike || has_made(usual.account, odd.call)) {
    return cat("Rank ", rank, " skipped a call, or makes its calls in another order");
  }
  if (has_made(odd.account, usual.call)) {
    return cat("The names differ: rank ", usual.account.rank, " has not used ", quoted(odd.call),
               " lately");
  }
  const std::string& place = odd.account.place;
  if (place.empty() || place != usual.account.place) {
    return sources_read
               ? "The names differ: by their source, neither rank comes to the other's"
               : cat("Rank ", rank, " skipped a call, or its calls differ in their names or order");
  }
  return sources_read
             ? "The names differ: both calls come from " + place
             : cat("Both calls come from ", place, ", so the names differ, or their order does");
}

}  // namespace ringfuse
