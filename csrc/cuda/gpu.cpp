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
  EventPtr event(taken, [self = shared_from_this(), &spare](Event used) {
    const std::lock_guard returning(self->mutex_);
    spare.push_back(used);
  });
  api_->record(taken, stream);
  return event;
}

void Gpu::allocate(TensorView& tensor, Stream stream) {
  tensor.data = api_->allocate(std::max<std::size_t>(tensor.bytes(), 1), stream);
  tensor.owner.reset(tensor.data, [self = shared_from_this(), stream](void* memory) {
    clean_up_on(*self->api_, self->index_, [&] { self->api_->release(memory, stream); });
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

std::shared_ptr<std::byte> Gpu::fusion_buffer(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (auto in_use = fusion_buffer_.lock()) return in_use;
  std::shared_ptr<std::byte> buffer(static_cast<std::byte*>(api_->allocate_for_nccl(bytes)),
                                    [api = api_, index = index_](std::byte* memory) {
                                      clean_up_on(*api, index,
                                                  [&] { api->release_for_nccl(memory); });
                                    });
  fusion_buffer_ = buffer;
  return buffer;
}

}  // namespace ringfuse::cuda
