#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "core/clock.h"
#include "core/log.h"

namespace ringfuse {

// docs/running.md describes these.
struct Settings {
  std::uint64_t fusion_threshold = std::uint64_t{128} << 20;
  bool force_ring = false;
  bool autotune = false;
  std::string timeline;
  bool timeline_mark_cycles = false;
  std::uint64_t timeline_max_bytes = 250'000'000;
  LogLevel log_level = LogLevel::kWarning;
  bool mpi_threads_disable = false;
  std::string host_id;
  std::string interfaces;
  std::string secret;
  bool stall_check_disable = false;
  Duration stall_warning = std::chrono::seconds(60);
  Duration stall_shutdown{};                              // Zero for never.
  Duration heartbeat_timeout = std::chrono::seconds(60);  // Zero for none.
  Duration init_timeout = std::chrono::minutes(30);       // For all ranks to call `init`.
  std::string meetings;         // The folder in which the tasks of an srun meet, or empty for none.
  std::string failure_records;  // A folder, or empty for none.
  bool elastic = false;         // Set by the launcher.
  std::string agent;            // The socket of the launcher's agent, if one started this process.
  Duration gpu_timeout = std::chrono::minutes(10);  // Zero for none.

  // No variable sets these.
  Duration hold_back = std::chrono::microseconds(200);  // A pause this long ends a burst of calls.
  std::size_t message_bytes = 0, lanes = 0;             // Unless zero, in place of the measured.
  std::size_t gpu_buffer_bytes = std::size_t{64} << 20;
  Duration gpu_abort_grace = std::chrono::seconds(1);   // For a launch to return, before an abort.
  Duration gpu_abort_limit = std::chrono::seconds(60);  // For the GPU to stop, after one.

  // For each step of a handshake, which starts when all ranks are running and has no heartbeats.
  [[nodiscard]] Duration handshake_limit() const {
    return heartbeat_timeout > Duration() ? heartbeat_timeout : std::chrono::seconds(60);
  }
};

inline std::string not_all_came_within(Duration init_timeout) {
  return cat("not all ranks called init within ", whole_seconds(init_timeout),
             " s, which RINGFUSE_INIT_TIMEOUT_SECONDS sets");
}

// Gives a variable's value, or null.
using Environment = std::function<const char*(const char*)>;

// Throws `std::invalid_argument`, naming the variable and its allowed values.
Settings read_settings(const Environment& environment);

}  // namespace ringfuse
