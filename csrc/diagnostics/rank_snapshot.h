#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ringfuse/export.h"

namespace ringfuse {

// What one rank says of itself. Ranks are the job's. docs/hangs.md describes it as JSON.
struct RankSnapshot {
  struct Wait {
    std::string operation;
    double seconds = 0;
    bool transferring = false;  // All ranks have submitted it.
    std::vector<int> peers{};   // The only ranks that it needs, as a message does. Empty for all.
  };

  struct Set {
    std::vector<int> ranks{};  // Empty for the whole job.
    bool joined = false;
    std::vector<Wait> waits{};
    std::uint64_t submitted = 0;
    std::vector<std::string> recent{};
  };

  [[nodiscard]] std::string to_json() const;
  // Throws `std::invalid_argument`.
  RINGFUSE_API static RankSnapshot from_json(std::string_view text);

  std::string job;
  int rank = 0;
  int size = 1;
  std::string host;
  int pid = 0;
  std::string ending;  // Why the job failed, if it has.
  bool left = false;   // It was the first to call shutdown.
  std::vector<Set> sets;
  std::vector<int> neighbours;
  std::vector<int> stopped_neighbours;
  std::string place;  // The innermost line of the program's own, if it is in Python.
  std::string stack;
  bool interpreter_busy = false;  // Something holds the GIL, so there is neither.
};

}  // namespace ringfuse
