#include "api/timeline_session.h"

#include <unistd.h>

#include <array>
#include <filesystem>
#include <system_error>

#include "core/range.h"
#include "net/socket.h"
#include "timeline/trace_file.h"
#include "tracing/clock_sync.h"

namespace ringfuse {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kBlockBytes = std::size_t{1} << 20;

// Rank 0's decisions. Other ranks' are ignored.
struct Order {
  std::uint64_t run;
  std::uint64_t max_bytes;
  std::chrono::microseconds epoch;
  bool wanted;
  bool mark_cycles;
};

// A file's trouble on one rank must not leave the others waiting, so it travels as text.
template <class Work>
void keep_first_error(std::string& error, Work work) {
  try {
    if (error.empty()) work();
  } catch (const std::runtime_error& caught) {
    error = caught.what();
  }
}

// The text of the lowest rank that has any, on every rank.
std::string first_text(SideChannel& channel, std::string text) {
  const std::vector<std::size_t> sizes = channel.allgather(text.size());
  for (int source = 0; source < channel.size(); ++source) {
    if (sizes[source] == 0) continue;
    text.resize(sizes[source]);
    if (channel.rank() != source) channel.receive(source, std::as_writable_bytes(std::span(text)));
    for (int peer = 0; peer < channel.size() && channel.rank() == source; ++peer) {
      if (peer != source) channel.send(peer, std::as_bytes(std::span(text)));
    }
    break;
  }
  return text;
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::chrono::microseconds wall_time_of_steady_zero() {
  return std::chrono::duration_cast<std::chrono::microseconds>(
      std::chrono::system_clock::now().time_since_epoch() - Clock::now().time_since_epoch());
}

// An error of this rank's file, as opposed to one of the channel.
struct FileError : Error {
  using Error::Error;
};

}  // namespace

std::string numbered_path(const fs::path& path, int number) {
  if (number == 1) return path;
  return path.parent_path() / cat(path.stem().string(), '.', number, path.extension().string());
}

TimelineSession::TimelineSession(Engine& engine, TimelineRecorder& recorder,
                                 const Settings& settings)
    : engine_(engine),
      recorder_(recorder),
      max_bytes_(settings.timeline_max_bytes),
      log_{settings.log_level, engine.group().topology.rank()} {
  start(settings.timeline, settings.timeline_mark_cycles);
}

TimelineSession::~TimelineSession() = default;

// If the channel breaks off, the peers would wait on it for ever, so that fails the job.
template <class Work>
void TimelineSession::on_channel(Work work) {
  SideChannel channel(*engine_.group().transport, kTimelineTag, engine_.health(),
                      engine_.interrupter());
  try {
    work(channel);
  } catch (const FileError& error) {
    throw Error(error.what());
  } catch (const std::exception& error) {
    engine_.fail(error.what());
    throw ShutdownError(engine_.health().reason());
  }
}

void TimelineSession::start(const std::string& own_path, bool mark_cycles) {
  const std::lock_guard lock(mutex_);
  on_channel([&](SideChannel& channel) {
    std::error_code ignored;
    const bool running = file_ && fs::equivalent(file_->path(), own_path, ignored);
    const Order order = channel.allgather(Order{make_secret()[0], max_bytes_ / channel.size(),
                                                wall_time_of_steady_zero(),
                                                !own_path.empty() && !running, mark_cycles})[0];
    if (!order.wanted) return;
    const timeline::Process process{
        order.run,  channel.rank(), channel.size(), host_name(), measure_clock_offset(channel),
        order.epoch};

    // Rank 0 goes first, so that a bad path leaves no parts about.
    std::unique_ptr<timeline::TraceFile> file;
    std::string path;
    for (const bool rank_zero : {true, false}) {
      std::string error;
      keep_first_error(error, [&] {
        if ((channel.rank() == 0) != rank_zero) return;
        file = rank_zero ? open_unused(own_path, order.max_bytes)
                         : open_part(path, order.run, order.max_bytes);
        file->write_header(process);
      });
      if (error = first_text(channel, error); !error.empty()) throw FileError(error);
      if (rank_zero) path = first_text(channel, file ? file->path() : "");
    }
    stop(channel);
    file_ = std::move(file);
    recorder_.start(*file_, order.mark_cycles);
  });
}

std::unique_ptr<timeline::TraceFile> TimelineSession::open(const std::string& path,
                                                           std::uint64_t max_bytes) const {
  return std::make_unique<timeline::TraceFile>(path, max_bytes, [log = log_](const auto& error) {
    log(LogLevel::kWarning, error.what(), "; the timeline ends here, and training goes on");
  });
}

// Groups with different first ranks, such as two of DDP's, all take their path from one variable.
std::unique_ptr<timeline::TraceFile> TimelineSession::open_unused(const std::string& path,
                                                                  std::uint64_t max_bytes) const {
  for (int number = 1;; ++number) {
    try {
      return open(numbered_path(path, number), max_bytes);
    } catch (const timeline::TraceFile::InUse& error) {
      log_(LogLevel::kWarning, error.what(), "; trying ", numbered_path(path, number + 1));
    }
  }
}

// Scripts written for Horovod need the path to be writable on rank 0's host only.
std::unique_ptr<timeline::TraceFile> TimelineSession::open_part(const std::string& path,
                                                                std::uint64_t run,
                                                                std::uint64_t max_bytes) const {
  const std::string suffix = cat(".rank", log_.rank);
  try {
    return open(fs::absolute(path + suffix), max_bytes);
  } catch (const std::system_error& error) {
    const fs::path elsewhere = fs::temp_directory_path() / cat("ringfuse-timeline-", run, suffix);
    log_(LogLevel::kWarning, error.what(), "; keeping this rank's part in ", elsewhere);
    return open(elsewhere, max_bytes);
  }
}

void TimelineSession::stop() {
  const std::lock_guard lock(mutex_);
  if (file_) on_channel([&](SideChannel& channel) { stop(channel); });
}

void TimelineSession::stop_or_warn() noexcept {
  try {
    stop();
  } catch (const std::exception& error) {
    log_(LogLevel::kWarning, "the timeline's parts were not joined (", error.what(),
         "); `ringfuse timeline merge FILE` joins them");
  }
}

void TimelineSession::stop(SideChannel& channel) {
  if (!file_) return;
  const std::unique_ptr<timeline::TraceFile> file = std::move(file_);
  std::string error;
  keep_first_error(error, [&] { recorder_.stop(); });
  if (engine_.health().failed()) throw ShutdownError(engine_.health().reason());
  if (error = first_text(channel, error); !error.empty()) throw FileError(error);

  const std::vector<std::uint64_t> sizes = channel.allgather(file->events_size());
  for (int part = 1; part < channel.size(); ++part) {
    if (channel.rank() != 0 && channel.rank() != part) continue;
    for (const Range range : Range{0, sizes[part]}.slices(kBlockBytes)) {
      std::string block(range.count, ' ');
      if (channel.rank() == 0) {
        channel.receive(part, std::as_writable_bytes(std::span(block)));
        keep_first_error(error, [&] { file->append_events(block, range.begin == 0); });
      } else {
        keep_first_error(error, [&] { block = file->read_events(range.begin, range.count); });
        channel.send(0, std::as_bytes(std::span(block)));
      }
    }
  }
  if (error = first_text(channel, error); !error.empty()) throw FileError(error);
  const bool is_joined = channel.allgather(int{file->is_disk_full()})[0] == 0;
  if (channel.rank() != 0 && is_joined) unlink(file->path().c_str());
  if (file->is_cut() && !file->is_disk_full()) {
    log_(LogLevel::kWarning,
         "the timeline was cut short; RINGFUSE_TIMELINE_MAX_BYTES sets its size");
  }
}

}  // namespace ringfuse
