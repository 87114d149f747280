#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "diagnostics/pending_ops.h"

namespace ringfuse {

// The operations that some ranks have submitted and others have not. Ranks are the job's.
class Stalls {
 public:
  // From each rank's standing, if it gave one.
  Stalls(std::span<const std::optional<Standing>> standings, std::span<const int> job_ranks);

  // Keeps only what `earlier` found too. Ranks answer at different moments, so a single query
  // misses an operation on those that finish it meanwhile.
  void confirm(const Stalls& earlier);

  // Zero if there are none.
  [[nodiscard]] Duration longest_wait() const;
  // "allreduce.x has waited 60 s for rank 2", of the one that has waited longest.
  [[nodiscard]] std::string headline() const;
  // Horovod's form, of those that have waited `at_least`: a line for each rank, with what it lacks.
  [[nodiscard]] std::string missing_ranks(Duration at_least, bool ending) const;
  [[nodiscard]] const std::vector<int>& silent_ranks() const { return silent_; }

 private:
  struct Stall {
    std::string label;
    Duration waited{};
    std::vector<int> missing;
  };

  [[nodiscard]] const Stall& longest() const;

  std::map<std::uint64_t, Stall> by_key_;
  std::vector<int> silent_;
};

}  // namespace ringfuse
