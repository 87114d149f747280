#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "cuda/gpu.h"

namespace ringfuse::cuda {

// Work that has been put on a stream.
struct Launch {
  Stream stream;
  EventPtr ready{};  // These two only if it is timed.
  EventPtr begin{};
  EventPtr end{};  // Null if CUDA failed even to record it.
  // Set, after `why_lost`, if the job failed before the work was seen to finish.
  std::atomic<bool> lost{false};
  std::string why_lost{};
};

// Puts one operation between its caller's earlier and later work on the GPU, by events alone.
class Ordering {
 public:
  // At submission, having entered the GPU: marks what the callers' streams hold so far.
  // `stream_ordered` is as in `TensorView`, of all the tensors.
  Ordering(std::shared_ptr<Gpu> gpu, std::vector<Stream> callers, bool stream_ordered, bool timed);

  // For a call that has no handle, while its thread waits for it.
  void set_blocked_thread(std::thread::id thread) { blocked_thread_ = thread; }

  // For the thread that launches, before the operation is done.

  // The caller's stream, if this thread is that caller, and blocked. Running there saves two hops.
  [[nodiscard]] std::optional<Stream> stream_of_blocked_caller() const;
  // Programs compute on that one. Another, such as FSDP's, may only be fetching ahead.
  [[nodiscard]] bool blocks_default_stream() const;
  // The mark of the submission, if that is timed.
  [[nodiscard]] const EventPtr& ready() const { return ready_; }
  void follow_callers(Stream stream);
  // What it returns keeps the two alive, unless a wait lets go of them sooner.
  std::shared_ptr<void> launched(std::shared_ptr<const Launch> launch, const TensorView& input,
                                 const TensorView& output);

  // For any thread, once it is done.

  // Puts later work after the operation: that of `stream`, or else of the callers' streams.
  void precede(std::optional<Stream> stream);
  [[nodiscard]] bool has_follower() const { return follower_ != gpu_->stream(); }
  // For use on a stream that the last `precede` was for.
  [[nodiscard]] TensorView lend(const TensorView& result) const {
    return gpu_->lend(result, follower_);
  }
  // Whether the GPU has finished, or never will.
  [[nodiscard]] bool has_finished() const;
  // Null unless the work was lost.
  [[nodiscard]] const std::string* why_lost() const;

 private:
  using Owners = std::vector<std::shared_ptr<void>>;

  std::shared_ptr<Gpu> gpu_;
  std::vector<Stream> callers_;
  std::vector<EventPtr> submitted_;
  EventPtr ready_;
  std::shared_ptr<const Launch> launch_;
  std::weak_ptr<Owners> owners_;
  std::atomic<bool> may_let_go_early_;
  std::atomic<std::thread::id> blocked_thread_{};
  std::atomic<Stream> follower_;  // The GPU's own, until `precede`.
};

}  // namespace ringfuse::cuda
