#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

namespace timeline {

inline constexpr int kFormatVersion = 1;

using Clock = std::chrono::steady_clock;
using TimePoint = Clock::time_point;
using Args = nlohmann::ordered_json;

// One of the processes whose traces make up a run.
struct Process {
  std::uint64_t run = 0;
  int rank = 0;
  int ranks = 1;
  std::string host;
  std::chrono::nanoseconds clock_offset{0};  // Added to this process's clock to get the run's.
  std::chrono::microseconds epoch{0};        // The wall time at which the run's clock read zero.
};

struct Event {
  int track;
  std::string_view category;
  std::string_view name;
  TimePoint time;
  Args args = nullptr;
};

// A JSON array of Chrome trace events, one a line, that is complete after every flush. Not
// thread-safe.
class TraceFile {
 public:
  using OnFullDisk = std::function<void(const std::system_error&)>;

  struct InUse : std::system_error {
    using system_error::system_error;
  };

  // Truncates `path`. Throws `InUse` if another `TraceFile` has it, and `std::system_error` if it
  // cannot be written. A full disk is no error: `on_full_disk` hears of it once, on the thread that
  // wrote, and the trace ends there.
  TraceFile(std::string path, std::uint64_t max_bytes, OnFullDisk on_full_disk = {});
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  ~TraceFile();

  [[nodiscard]] const std::string& path() const { return path_; }

  // Comes before any event.
  void write_header(const Process& process);
  void name_track(int track, std::string_view name);

  void instant(const Event& event);
  void span(const Event& event, TimePoint end);
  // Spans whose end is not yet known nest on each track. An end without a beginning is ignored.
  void begin(const Event& event);
  void end(int track, TimePoint time);
  void end_all(TimePoint time);

  // Marks the trace as incomplete from `time` on, and takes no more events. A trace that reaches
  // its size does this by itself.
  void cut(TimePoint time, std::string_view why);
  [[nodiscard]] bool is_cut() const { return cut_; }
  [[nodiscard]] bool is_disk_full() const { return disk_full_; }

  // Throws `std::system_error`.
  void flush();

  // The flushed events as text, without the array's brackets, and how to add such text from
  // another file: its first block has to say so.
  [[nodiscard]] std::uint64_t events_size() const;
  [[nodiscard]] std::string read_events(std::uint64_t offset, std::size_t length) const;
  void append_events(std::string_view block, bool first);

 private:
  struct OpenSpan {
    std::string line_start;
    std::size_t reserved;
  };

  [[nodiscard]] std::string line_start(const Event& event) const;
  [[nodiscard]] std::string timestamp(TimePoint time) const;
  [[nodiscard]] std::string line(const Event& event, std::string_view phase) const;
  bool add_if_room(const std::string& line, TimePoint time, std::size_t reserve = 0);
  void add(std::string_view line);
  void add_metadata(int track, std::string_view name, const Args& args);
  void on_write_error();

  std::string path_;
  OnFullDisk on_full_disk_;
  int descriptor_;
  std::uint64_t max_bytes_;
  Process process_;
  std::uint64_t flushed_ = 0;  // Bytes in the file, not counting the closing bracket.
  std::string pending_;
  std::map<int, std::vector<OpenSpan>> open_spans_;
  std::uint64_t reserved_ = 0;  // For the ends of the open spans.
  TimePoint latest_{};
  bool cut_ = false;
  bool disk_full_ = false;
};

}  // namespace timeline
