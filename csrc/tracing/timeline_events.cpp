#include "tracing/timeline_events.h"

#include "core/text.h"

namespace ringfuse {
namespace {

// Chrome shows tracks in this order, and slows down with very many.
constexpr int kFirstThreadTrack = 1;
constexpr int kEngineTrack = 10'000;
constexpr int kMostEngineTracks = 1'000;
constexpr int kFirstGpuTrack = kEngineTrack + kMostEngineTracks;
constexpr int kMostGpuTracks = 100;
constexpr int kFirstNamedTrack = kFirstGpuTrack + kMostGpuTracks;
constexpr int kMostNamedTracks = 2'000;
constexpr int kFirstSharedTrack = kFirstNamedTrack + kMostNamedTracks;

// Horovod's names.
std::string span_name(const Operation& operation) {
  return operation.options.op == ReduceOp::kAdasum ? "ADASUM" : capital_name_of(operation.kind);
}

std::string activity_name(const char* prefix, const Operation& operation) {
  const bool is_adasum = operation.options.op == ReduceOp::kAdasum;
  return prefix + std::string(is_adasum ? "ADASUM" : operation.traits().activity);
}

timeline::Args args_of(const Batch& batch, const std::string& algorithm) {
  timeline::Args tensors = timeline::Args::array();
  for (const auto& [operation, index] : batch.members) tensors.push_back(operation->label(index));
  return {{"algorithm", algorithm},
          {"bytes", batch.bytes},
          {"dtype", name_of(batch.dtype())},
          {"tensors", std::move(tensors)}};
}

}  // namespace

TimelineEvents::TimelineEvents(timeline::TraceFile& file, bool mark_cycles)
    : file_(file), mark_cycles_(mark_cycles) {
  track_of_engine(0);
}

void TimelineEvents::submitted(const Operation& operation, TimePoint time) {
  file_.begin({track_of(operation),
               "negotiate",
               "NEGOTIATE_" + span_name(operation),
               time,
               {{"name", operation.label()}}});
}

void TimelineEvents::agreed(int set, std::uint64_t round, std::span<const OperationPtr> operations,
                            TimePoint waiting_since, TimePoint time) {
  if (mark_cycles_) file_.instant({track_of_engine(set), "round", "CYCLE_START", time});
  file_.span({track_of_engine(set),
              "round",
              "WAIT_FOR_PEERS",
              waiting_since,
              {{"round", round}, {"ready", operations.size()}}},
             time);
  for (const OperationPtr& operation : operations) file_.end(track_of(*operation), time);
}

void TimelineEvents::transferred(int set, const Batch& batch, Route route, TimePoint begin,
                                 TimePoint end) {
  const std::string algorithm = cat(route.two_level ? "shm+" : "", name_of(route.algorithm));
  const std::uint64_t number = ++batches_;
  for (std::size_t first = 0, next = 0; first < batch.members.size(); first = next) {
    const Member& member = batch.members[first];
    std::size_t bytes = 0;
    for (; next < batch.members.size() && batch.members[next].operation == member.operation;
         ++next) {
      bytes += batch.members[next].bytes();
    }
    timeline::Args args{{"name", member.operation->label()},
                        {"dtype", name_of(batch.dtype())},
                        {"bytes", bytes},
                        {"algorithm", algorithm},
                        {"batch", number}};
    if (next == first + 1) args["shape"] = format_shape(member.output().shape);
    file_.span({track_of(*member.operation), "operation", span_name(batch.first()), begin,
                std::move(args)},
               end);
  }
  const bool launch = route.algorithm == Algorithm::kNccl;
  const char* prefix = launch ? "LAUNCH_" : route.uses_network() ? "MPI_" : "SHM_";
  timeline::Args args = args_of(batch, algorithm);
  args["batch"] = number;
  if (route.uses_network() && !launch) args["wire_bytes"] = route.wire_bytes;
  if (batch.wire_dtype() != batch.dtype() || (route.uses_network() && batch.codec())) {
    args["compression"] = name_of(batch.first().options.compression);
  }
  file_.span({track_of_engine(set), launch ? "launch" : "transfer",
              activity_name(prefix, batch.first()), begin, std::move(args)},
             end);
}

void TimelineEvents::ran_on_gpu(int gpu, const Batch& batch, TimePoint begin, TimePoint end) {
  const int track = kFirstGpuTrack + gpu % kMostGpuTracks;
  if (named_gpus_.insert(gpu).second) file_.name_track(track, cat("GPU ", gpu));
  file_.span({track, "transfer", activity_name("NCCL_", batch.first()), begin,
              args_of(batch, std::string(name_of(Algorithm::kNccl)))},
             end);
}

void TimelineEvents::messaged(const Operation& operation, std::string_view route, TimePoint end) {
  const TensorView& tensor = operation.inputs[0];
  file_.end(track_of(operation), operation.matched_at);
  file_.span({track_of(operation),
              "operation",
              span_name(operation),
              operation.matched_at,
              {{"name", operation.label()},
               {"dtype", name_of(tensor.dtype)},
               {"bytes", tensor.bytes()},
               {"algorithm", route},
               {"peer", operation.kind == Kind::kSend ? operation.root : operation.sender},
               {"shape", format_shape(tensor.shape)}}},
             end);
}

void TimelineEvents::completed(const Operation& operation, TimePoint time) {
  const int track = track_of(operation);
  file_.end(track, time);  // If it was never agreed.
  if (operation.error) {
    file_.instant({track, "error", "ERROR", time, {{"message", operation.error_message()}}});
  }
  if (borrowed_tracks_.erase(operation.key) > 0) free_tracks_.insert(track);
}

void TimelineEvents::span_began(int thread, const std::string& name, TimePoint time) {
  file_.begin({track_of_thread(thread), "user", name, time});
}

void TimelineEvents::span_ended(int thread, TimePoint time) {
  file_.end(track_of_thread(thread), time);
}

int TimelineEvents::track_of(const Operation& operation) {
  if (const auto own = named_tracks_.find(operation.key); own != named_tracks_.end()) {
    return own->second;
  }
  const bool has_own_name = !operation.options.name.empty() && !operation.traits().is_message;
  if (has_own_name && named_tracks_.size() < kMostNamedTracks) {
    const int track = kFirstNamedTrack + int(named_tracks_.size());
    file_.name_track(track, operation.label());
    return named_tracks_[operation.key] = track;
  }
  const auto [borrowed, is_new] = borrowed_tracks_.try_emplace(operation.key);
  if (is_new && free_tracks_.empty()) {
    borrowed->second = kFirstSharedTrack + int(borrowed_tracks_.size()) - 1;
    file_.name_track(borrowed->second, cat("other operations ", borrowed_tracks_.size()));
  } else if (is_new) {
    borrowed->second = free_tracks_.extract(free_tracks_.begin()).value();
  }
  return borrowed->second;
}

int TimelineEvents::track_of_engine(int set) {
  const int next = kEngineTrack + int(engine_tracks_.size()) % kMostEngineTracks;
  const auto [entry, is_new] = engine_tracks_.try_emplace(set, next);
  if (is_new) file_.name_track(next, set == 0 ? "engine" : cat("engine of subset ", set));
  return entry->second;
}

int TimelineEvents::track_of_thread(int thread) {
  const int next = kFirstThreadTrack + int(thread_tracks_.size()) % (kEngineTrack - 1);
  const auto [entry, is_new] = thread_tracks_.try_emplace(thread, next);
  if (is_new) file_.name_track(next, cat("thread ", thread));
  return entry->second;
}

}  // namespace ringfuse
