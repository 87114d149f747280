#include "timeline/trace_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <system_error>
#include <tuple>

namespace timeline {
namespace {

constexpr std::string_view kOpening = "[\n";
constexpr std::string_view kSeparator = ",\n";
constexpr std::size_t kRoomForCutMark = 256;
constexpr std::size_t kRoomForEndFields = 80;
constexpr std::size_t kLargestPending = std::size_t{1} << 20;

// Bytes that are not UTF-8 become U+FFFD.
std::string to_json(const Args& value) {
  return value.dump(-1, ' ', false, Args::error_handler_t::replace);
}

std::string microseconds(std::chrono::nanoseconds time) {
  const std::int64_t count = std::max<std::int64_t>(0, time.count());
  std::string fraction = std::to_string(1000 + count % 1000);
  fraction[0] = '.';
  return std::to_string(count / 1000) + fraction;
}

}  // namespace

TraceFile::TraceFile(std::string path, std::uint64_t max_bytes, OnFullDisk on_full_disk)
    : path_(std::move(path)),
      on_full_disk_(std::move(on_full_disk)),
      descriptor_(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)),
      max_bytes_(max_bytes) {
  if (descriptor_ < 0) {
    on_write_error();
  } else if (std::filesystem::is_regular_file(path_)) {
    // A file system that has no locks gives another error.
    if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      close(descriptor_);
      throw InUse(EBUSY, std::generic_category(), "another timeline is written to '" + path_ + "'");
    }
    if (ftruncate(descriptor_, 0) != 0) on_write_error();
  }
}

TraceFile::~TraceFile() {
  flock(descriptor_, LOCK_UN);  // A forked child would keep it.
  close(descriptor_);
}

void TraceFile::write_header(const Process& process) {
  process_ = process;
  add_metadata(0, "process_name",
               {{"name", "rank " + std::to_string(process.rank)},
                {"start_time_since_epoch_in_micros", process.epoch.count()},
                {"ringfuse_timeline_version", kFormatVersion},
                {"run", std::to_string(process.run)},
                {"ranks", process.ranks},
                {"host", process.host}});
  add_metadata(0, "process_sort_index", {{"sort_index", process.rank}});
  flush();
}

void TraceFile::name_track(int track, std::string_view name) {
  add_metadata(track, "thread_name", {{"name", name}});
  add_metadata(track, "thread_sort_index", {{"sort_index", track}});
}

void TraceFile::add_metadata(int track, std::string_view name, const Args& args) {
  const std::string text = to_json(
      {{"name", name}, {"ph", "M"}, {"pid", process_.rank}, {"tid", track}, {"args", args}});
  if (flushed_ == 0) {
    add(text);  // No size is too small for the header.
  } else {
    add_if_room(text, latest_);
  }
}

void TraceFile::instant(const Event& event) {
  add_if_room(line(event, R"("i","s":"t")"), event.time);
}

void TraceFile::span(const Event& event, TimePoint end) {
  add_if_room(line(event, R"("X","dur":)" + microseconds(end - event.time)), end);
}

void TraceFile::begin(const Event& event) {
  std::string start = line_start(event);
  const std::size_t reserve = start.size() + kRoomForEndFields;
  if (add_if_room(line(event, R"("B")"), event.time, reserve)) {
    open_spans_[event.track].push_back({std::move(start), reserve});
    reserved_ += reserve;
  }
}

void TraceFile::end(int track, TimePoint time) {
  std::vector<OpenSpan>& spans = open_spans_[track];
  if (spans.empty()) return;
  add(spans.back().line_start + R"("E")" + timestamp(time) + '}');
  reserved_ -= spans.back().reserved;
  spans.pop_back();
}

void TraceFile::end_all(TimePoint time) {
  for (auto& [track, spans] : open_spans_) {
    for (; !spans.empty(); spans.pop_back()) {
      add(spans.back().line_start + R"("E")" + timestamp(time) + R"(,"args":{"unfinished":true}})");
    }
  }
  reserved_ = 0;
}

void TraceFile::cut(TimePoint time, std::string_view why) {
  if (cut_) return;
  cut_ = true;
  end_all(time);
  add(line({0, "timeline", "TIMELINE_CUT", time, {{"reason", why}}}, R"("i","s":"p")"));
}

std::string TraceFile::line_start(const Event& event) const {
  return R"({"name":)" + to_json(event.name) + R"(,"cat":)" + to_json(event.category) +
         R"(,"pid":)" + std::to_string(process_.rank) + R"(,"tid":)" + std::to_string(event.track) +
         R"(,"ph":)";
}

std::string TraceFile::timestamp(TimePoint time) const {
  return R"(,"ts":)" + microseconds(time.time_since_epoch() + process_.clock_offset);
}

std::string TraceFile::line(const Event& event, std::string_view phase) const {
  std::string text = line_start(event).append(phase) + timestamp(event.time);
  if (!event.args.is_null()) text += R"(,"args":)" + to_json(event.args);
  return text + '}';
}

bool TraceFile::add_if_room(const std::string& line, TimePoint time, std::size_t reserve) {
  if (cut_) return false;
  latest_ = std::max(latest_, time == TimePoint() ? Clock::now() : time);
  if (flushed_ + pending_.size() + reserved_ + line.size() + reserve + kRoomForCutMark >
      max_bytes_) {
    cut(latest_, "it reached its size limit");
    return false;
  }
  add(line);
  return true;
}

void TraceFile::add(std::string_view line) {
  pending_ += flushed_ == 0 && pending_.empty() ? kOpening : kSeparator;
  pending_ += line;
  if (pending_.size() > kLargestPending) flush();
}

void TraceFile::flush() {
  if (disk_full_) pending_.clear();
  if (pending_.empty()) return;
  pending_ += ']';  // The next flush writes over it.
  for (std::size_t done = 0; done < pending_.size();) {
    const auto written = TEMP_FAILURE_RETRY(pwrite(descriptor_, pending_.data() + done,
                                                   pending_.size() - done, off_t(flushed_ + done)));
    if (written < 0) return on_write_error();
    done += std::size_t(written);
  }
  flushed_ += pending_.size() - 1;
  pending_.clear();
}

void TraceFile::on_write_error() {
  const int code = errno;
  const std::system_error error(code, std::generic_category(),
                                "cannot write the timeline to '" + path_ + "'");
  if (code != ENOSPC && code != EDQUOT) throw std::system_error(error);
  cut_ = disk_full_ = true;
  // The bracket goes where it was, which takes no new room.
  if (ftruncate(descriptor_, off_t(flushed_ == 0 ? 0 : flushed_ + 1)) == 0 && flushed_ > 0) {
    std::ignore = pwrite(descriptor_, "]", 1, off_t(flushed_));
  }
  if (on_full_disk_) on_full_disk_(error);
}

std::uint64_t TraceFile::events_size() const {
  return flushed_ == 0 ? 0 : flushed_ - kOpening.size();
}

std::string TraceFile::read_events(std::uint64_t offset, std::size_t length) const {
  std::string block(length, '\0');
  if (pread(descriptor_, block.data(), length, off_t(kOpening.size() + offset)) !=
      ssize_t(length)) {
    throw std::runtime_error("cannot read the timeline back from '" + path_ + "'");
  }
  return block;
}

void TraceFile::append_events(std::string_view block, bool first) {
  if (first) pending_ += kSeparator;
  pending_ += block;
  flush();
}

}  // namespace timeline
