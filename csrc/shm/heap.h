#pragma once

#include <atomic>
#include <cstddef>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "ringfuse/tensor.h"
#include "shm/segment.h"

namespace ringfuse {

// One rank's tensors in the file of its host's segment, where its peers can reach them. The ranks
// take their places from the file's end, and each reuses its own. Thread-safe.
class Heap : public std::enable_shared_from_this<Heap> {
 public:
  // `segment` is the whole job's, and has a file.
  explicit Heap(std::shared_ptr<Segment> segment) : segment_(std::move(segment)) {}

  // The memory outlives the job. Its pages go back to the system with its last owner, or if a
  // forked child has it longer, at a later call.
  std::shared_ptr<void> allocate(std::size_t bytes);

  [[nodiscard]] bool empty() const { return !in_use_.load(std::memory_order_relaxed); }
  // Where in the file `run` lies, if it is all in one of this rank's allocations.
  [[nodiscard]] std::optional<std::size_t> offset_of(std::span<const std::byte> run) const;
  // If the tensor lies in one of this rank's allocations, moves its pages out of the peers' reach.
  void unshare(const TensorView& tensor) const;
  [[nodiscard]] const FileDescriptor& file() const { return segment_->file(); }

 private:
  struct Place {
    std::size_t offset;
    std::size_t bytes;
  };

  Place take_place(std::size_t bytes);
  void release(void* data, Place place);
  void reclaim();  // Under the mutex.

  std::shared_ptr<Segment> segment_;
  const std::uint32_t fork_generation_ = fork_generation();
  mutable std::mutex mutex_;
  std::map<const std::byte*, Place> allocations_;
  std::deque<Place> freed_;                         // Not yet vacant.
  std::multimap<std::size_t, std::size_t> vacant_;  // Offsets, by their room: a power of two.
  std::atomic<bool> in_use_{false};
};

// The allocations of all ranks of the host, as one thread at a time sees them.
class HeapView {
 public:
  explicit HeapView(std::shared_ptr<const Heap> heap = nullptr) : heap_(std::move(heap)) {}

  // Null if this rank has allocated nothing.
  [[nodiscard]] const Heap* own() const { return heap_ && !heap_->empty() ? heap_.get() : nullptr; }

  // The start of the file, mapped up to `end` at least. Earlier results are then void.
  std::byte* map_up_to(std::size_t end);

 private:
  std::shared_ptr<const Heap> heap_;
  std::shared_ptr<void> mapping_;
  std::size_t mapped_bytes_ = 0;
};

}  // namespace ringfuse
