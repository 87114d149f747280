#pragma once

#include <span>
#include <string>
#include <vector>

#include "diagnostics/call.h"
#include "diagnostics/rank_snapshot.h"

namespace ringfuse {

// An operation that some ranks wait for. Ranks are the job's, in ascending order.
struct Stall {
  Call call;
  std::vector<int> waiting{};
  std::vector<int> missing{};  // They have not submitted it and not joined, or gave no snapshot.
  double seconds = 0;          // The longest of the waits.
  bool transferring = false;
  std::vector<int> peers{};
};

// Who waits for whom, from the snapshots of the ranks that gave one. In the order of their calls.
std::vector<Stall> find_stalls(std::span<const RankSnapshot> snapshots);

// Those that lack the same ranks in two looks, the longest first. Ranks answer at different
// moments, so a single look misses an operation on those that finish it meanwhile.
std::vector<Stall> confirm_stalls(std::span<const Stall> earlier, std::vector<Stall> later);

// "allreduce.x has waited 60 s for rank 2"
std::string headline_of(const Stall& stall);

// Horovod's form, of those that have waited `seconds`: a line for each rank, with what it lacks.
std::string list_missing_ranks(std::span<const Stall> stalls, double seconds, bool ending);

}  // namespace ringfuse
