#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cuda/gpu.h"

namespace ringfuse::cuda {

// Work that has been put on a GPU's stream.
struct Launch {
  EventPtr begin;  // Only for the timeline.
  EventPtr end;    // Null if CUDA failed even to record it.
  // Set, after `why_lost`, if the job failed before the work was seen to finish.
  std::atomic<bool> lost{false};
  std::string why_lost;
};

// Puts one operation between its caller's earlier and later work on the GPU, by events alone.
class Ordering {
 public:
  // At submission, having entered the GPU: marks what the callers' streams hold so far.
  Ordering(std::shared_ptr<Gpu> gpu, std::vector<Stream> callers);

  // For the thread that launches, before the operation is done.
  void follow_callers();
  void launched(std::shared_ptr<const Launch> launch) { launch_ = std::move(launch); }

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
  std::shared_ptr<Gpu> gpu_;
  std::vector<Stream> callers_;
  std::vector<EventPtr> submitted_;
  std::shared_ptr<const Launch> launch_;
  std::atomic<Stream> follower_;  // The GPU's own, until `precede`.
};

}  // namespace ringfuse::cuda
