#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "cuda/api.h"

namespace ringfuse::cuda {

using EventPtr = std::shared_ptr<OpaqueEvent>;

struct Allocation;

// What a rank keeps on one GPU, for all its sets of ranks. Callers have entered the GPU.
class RINGFUSE_API Gpu : public std::enable_shared_from_this<Gpu> {
 public:
  Gpu(std::shared_ptr<Api> api, int index);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  [[nodiscard]] Api& api() const { return *api_; }
  [[nodiscard]] int index() const { return index_; }
  // All of Ringfuse's work goes here.
  [[nodiscard]] Stream stream() const { return stream_; }

  // Any thread may drop what these return, without entering the GPU.
  EventPtr record(Stream stream, bool timed = false);
  // Gives a dense tensor its memory, as of this point in `stream`.
  std::shared_ptr<Allocation> allocate(TensorView& tensor, Stream stream);
  // The one that is in use, or else a new one.
  std::shared_ptr<std::byte> fusion_buffer(std::size_t bytes);

 private:
  std::shared_ptr<Api> api_;
  int index_;
  Stream stream_;
  std::mutex mutex_;
  std::array<std::vector<Event>, 2> spare_events_;  // Without timing, and with.
  std::weak_ptr<std::byte> fusion_buffer_;
};

// Memory that is released after the work that `last_user` then has.
struct Allocation {
  Allocation(std::shared_ptr<Gpu> owner, std::size_t bytes, Stream stream);
  ~Allocation();

  std::shared_ptr<Gpu> gpu;
  void* data;
  std::atomic<Stream> last_user;
};

}  // namespace ringfuse::cuda
