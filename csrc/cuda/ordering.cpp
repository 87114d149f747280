#include "cuda/ordering.h"

#include <span>

namespace ringfuse::cuda {

Ordering::Ordering(std::shared_ptr<Gpu> gpu, std::vector<Stream> callers)
    : gpu_(std::move(gpu)), callers_(std::move(callers)), follower_(gpu_->stream()) {
  for (Stream caller : callers_) {
    if (gpu_->api().is_capturing(caller)) {
      throw Error("a collective cannot be captured in a CUDA graph; call it outside the capture");
    }
    submitted_.push_back(gpu_->record(caller));
  }
}

void Ordering::follow_callers() {
  for (const EventPtr& event : submitted_) gpu_->api().wait(gpu_->stream(), event.get());
  submitted_.clear();
}

void Ordering::precede(std::optional<Stream> stream) {
  if (!launch_ || !launch_->end) return;
  const OnGpu on_gpu(gpu_->api(), gpu_->index());
  for (Stream later : stream ? std::span<const Stream>(&*stream, 1) : callers_) {
    gpu_->api().wait(later, launch_->end.get());
  }
  follower_ = stream.value_or(callers_.front());
}

bool Ordering::has_finished() const {
  if (!launch_ || launch_->lost) return true;
  const OnGpu on_gpu(gpu_->api(), gpu_->index());
  return gpu_->api().has_happened(launch_->end.get());
}

const std::string* Ordering::why_lost() const {
  return launch_ && launch_->lost ? &launch_->why_lost : nullptr;
}

}  // namespace ringfuse::cuda
