#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <vector>

#include "cuda/api.h"

namespace ringfuse::cuda {

using EventPtr = std::shared_ptr<OpaqueEvent>;

// What a rank keeps on one GPU, for all its sets of ranks. Callers have entered the GPU.
class RINGFUSE_API Gpu : public std::enable_shared_from_this<Gpu> {
 public:
  Gpu(std::shared_ptr<Api> api, int index);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  [[nodiscard]] Api& api() const { return *api_; }
  [[nodiscard]] std::shared_ptr<Api> shared_api() const { return api_; }
  [[nodiscard]] int index() const { return index_; }
  // Ringfuse's own.
  [[nodiscard]] Stream stream() const { return stream_; }

  // Any thread may drop what these return, without entering the GPU.
  EventPtr record(Stream stream, bool timed = false);
  // Gives a dense tensor its memory, as of this point in `stream`, which also releases it. That is
  // the GPU's own or the legacy one, since a caller's may have been destroyed by then.
  void allocate(TensorView& tensor, Stream stream);
  // For a tensor of the GPU's own stream: a view whose memory outlasts the work that `user` has
  // when the view is dropped.
  TensorView lend(TensorView tensor, Stream user);

  // For the holder of the launch turn.

  // The one that is in use, or else a new one, as of this point in the GPU's own stream.
  std::shared_ptr<void> fusion_buffer(std::size_t bytes);
  // Launches share that buffer, so they run one after another, whatever their streams.
  void follow_last_launch(Stream stream);
  void note_launch(Stream stream, const EventPtr& end);

 private:
  std::shared_ptr<Api> api_;
  int index_;
  Stream stream_;
  std::mutex mutex_;
  std::array<std::vector<Event>, 2> spare_events_;  // Without timing, and with.
  std::weak_ptr<void> fusion_buffer_;
  std::weak_ptr<OpaqueEvent> last_end_;  // The watchdog holds it until it has happened.
  bool last_was_on_own_stream_ = true;
};

}  // namespace ringfuse::cuda
