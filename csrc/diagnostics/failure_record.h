#pragma once

#include <string>

#include "diagnostics/rank_snapshot.h"

namespace ringfuse {

// Writes `folder`/JOB/rank-N.json, and returns that path. Older jobs' folders make room.
std::string save_failure_record(const std::string& folder, const RankSnapshot& snapshot);

}  // namespace ringfuse
