#include "cuda/ordering.h"

#include <span>
#include <utility>

namespace ringfuse::cuda {

Ordering::Ordering(std::shared_ptr<Gpu> gpu, std::vector<Stream> callers, bool stream_ordered,
                   bool timed)
    : gpu_(std::move(gpu)),
      callers_(std::move(callers)),
      may_let_go_early_(stream_ordered),
      follower_(gpu_->stream()) {
  for (Stream caller : callers_) {
    if (gpu_->api().is_capturing(caller)) {
      throw Error("a collective cannot be captured in a CUDA graph; call it outside the capture");
    }
    submitted_.push_back(gpu_->record(caller, timed));
    if (timed) ready_ = submitted_.back();
  }
}

std::optional<Stream> Ordering::stream_of_blocked_caller() const {
  if (blocked_thread_ != std::this_thread::get_id() || callers_.size() != 1) return std::nullopt;
  return callers_.front();
}

bool Ordering::blocks_default_stream() const {
  return blocked_thread_ != std::thread::id() && callers_ == std::vector<Stream>{nullptr};
}

void Ordering::follow_callers(Stream stream) {
  for (const EventPtr& event : std::exchange(submitted_, {})) {
    if (stream == gpu_->stream()) gpu_->api().wait(stream, event.get());
  }
}

std::shared_ptr<void> Ordering::launched(std::shared_ptr<const Launch> launch,
                                         const TensorView& input, const TensorView& output) {
  launch_ = std::move(launch);
  std::shared_ptr<Owners> owners = owners_.lock();
  if (!owners) owners_ = owners = std::make_shared<Owners>();
  owners->insert(owners->end(), {input.owner, output.owner});
  return owners;
}

void Ordering::precede(std::optional<Stream> stream) {
  if (!launch_ || !launch_->end) return;
  for (Stream later : stream ? std::span<const Stream>(&*stream, 1) : callers_) {
    if (later == launch_->stream) continue;
    const OnGpu on_gpu(gpu_->api(), gpu_->index());
    gpu_->api().wait(later, launch_->end.get());
  }
  follower_ = stream.value_or(callers_.front());
  // Whatever the allocator gives the memory to next then comes after the operation.
  const bool all_follow = !stream || (callers_.size() == 1 && callers_.front() == *stream);
  if (!all_follow || !may_let_go_early_.exchange(false)) return;
  if (const std::shared_ptr<Owners> owners = owners_.lock()) owners->clear();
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
