#pragma once

#include <span>
#include <string>

#include "core/clock.h"
#include "diagnostics/rank_snapshot.h"
#include "ringfuse/export.h"

namespace ringfuse {

// Says who waits for what, and what the others do instead, from the snapshots of the ranks that
// gave one. Waits shorter than `at_least` are taken for those of a job that is going on.
RINGFUSE_API std::string diagnose(std::span<const RankSnapshot> snapshots, Duration at_least);

// The `ending` of the first snapshot that has one, and the same about that moment.
std::string diagnose_ending(std::span<const RankSnapshot> snapshots);

}  // namespace ringfuse
