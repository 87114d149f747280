#include "cuda/gpu.h"

#include <algorithm>

namespace ringfuse::cuda {

Gpu::Gpu(std::shared_ptr<Api> api, int index)
    : api_(std::move(api)), index_(index), stream_(api_->create_stream()) {}

Gpu::~Gpu() {
  clean_up_on(*api_, index_, [&] {
    for (const std::vector<Event>& events : spare_events_) {
      for (Event event : events) api_->destroy_event(event);
    }
    api_->destroy_stream(stream_);
  });
}

EventPtr Gpu::record(Stream stream, bool timed) {
  std::vector<Event>& spare = spare_events_[timed ? 1 : 0];
  std::unique_lock lock(mutex_);
  if (spare.empty()) spare.push_back(api_->create_event(timed));
  Event taken = spare.back();
  spare.pop_back();
  lock.unlock();
  EventPtr event(taken, [self = shared_from_this(), &spare](Event used) mutable {
    const std::shared_ptr<Gpu> gpu = std::move(self);  // A weak pointer keeps the deleter.
    const std::lock_guard returning(gpu->mutex_);
    spare.push_back(used);
  });
  api_->record(taken, stream);
  return event;
}

void Gpu::allocate(TensorView& tensor, Stream stream) {
  tensor.data = api_->allocate(std::max<std::size_t>(tensor.bytes(), 1), stream);
  tensor.owner.reset(tensor.data, [self = shared_from_this(), stream](void* memory) mutable {
    const std::shared_ptr<Gpu> gpu = std::move(self);
    clean_up_on(*gpu->api_, gpu->index_, [&] { gpu->api_->release(memory, stream); });
  });
  tensor.gpu = index_;
  tensor.stream = stream;
}

TensorView Gpu::lend(TensorView tensor, Stream user) {
  tensor.stream = user;
  tensor.owner.reset(tensor.data, [self = shared_from_this(), user,
                                   memory = tensor.owner](void* /*data*/) mutable {
    clean_up_on(*self->api_, self->index_,
                [&] { self->api_->wait(self->stream_, self->record(user).get()); });
    memory.reset();
  });
  return tensor;
}

// It is not registered with NCCL: from 2.28.3 on, a launch on registered memory may wait for the
// host's other ranks in a loop that no abort ends.
std::shared_ptr<void> Gpu::fusion_buffer(std::size_t bytes) {
  if (auto in_use = fusion_buffer_.lock()) return in_use;
  TensorView buffer{nullptr, DType::kUInt8, {std::int64_t(bytes)}};
  allocate(buffer, stream_);
  fusion_buffer_ = buffer.owner;
  return buffer.owner;
}

void Gpu::follow_last_launch(Stream stream) {
  if (stream == stream_ && last_was_on_own_stream_) return;
  if (const EventPtr end = last_end_.lock()) api_->wait(stream, end.get());
}

void Gpu::note_launch(Stream stream, const EventPtr& end) {
  last_end_ = end;
  last_was_on_own_stream_ = stream == stream_;
}

}  // namespace ringfuse::cuda
