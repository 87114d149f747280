#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <string>

#include "collectives/side_channel.h"
#include "core/settings.h"
#include "engine/engine.h"
#include "tracing/timeline_recorder.h"

namespace ringfuse {

// trace.json, trace.2.json, and so on.
std::string numbered_path(const std::filesystem::path& path, int number);

// Starts and ends a timeline on all ranks together. Rank 0 writes FILE, and every other rank a
// part, FILE.rankN, so that a killed run loses nothing. At the end the parts travel to rank 0 over
// the transport, since hosts need not share a file system.
class TimelineSession {
 public:
  // Starts the timeline that rank 0's settings ask for, if any. All of these are collective.
  TimelineSession(Engine& engine, TimelineRecorder& recorder, const Settings& settings);
  ~TimelineSession();

  void start(const std::string& path, bool mark_cycles);
  void stop();
  void stop_or_warn() noexcept;

 private:
  void stop(SideChannel& channel);
  [[nodiscard]] std::unique_ptr<timeline::TraceFile> open(const std::string& path,
                                                          std::uint64_t max_bytes) const;
  [[nodiscard]] std::unique_ptr<timeline::TraceFile> open_unused(const std::string& path,
                                                                 std::uint64_t max_bytes) const;
  std::unique_ptr<timeline::TraceFile> open_part(const std::string& path, std::uint64_t run,
                                                 std::uint64_t max_bytes) const;
  template <class Work>
  void on_channel(Work work);

  Engine& engine_;
  TimelineRecorder& recorder_;
  std::uint64_t max_bytes_;
  Log log_;
  std::mutex mutex_;
  std::unique_ptr<timeline::TraceFile> file_;
};

}  // namespace ringfuse
