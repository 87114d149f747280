#include "cuda/clique.h"

#include <future>
#include <thread>
#include <utility>

namespace ringfuse::cuda {
namespace {

using namespace std::chrono_literals;

constexpr Duration kLongestClose = 10s;

}  // namespace

Clique::Clique(std::shared_ptr<Gpu> gpu, std::size_t buffer_bytes)
    : gpu_(std::move(gpu)),
      buffer_bytes_(buffer_bytes),
      buffer_(gpu_->fusion_buffer(buffer_bytes)) {}

Clique::Lock Clique::lock_unless_aborted() {
  Lock lock(mutex_);
  if (aborted_) throw Error("its NCCL communicator was aborted" + why_aborted_);
  return lock;
}

bool Clique::is_settled() {
  const Lock lock = lock_unless_aborted();
  return gpu_->api().is_settled(comm_);
}

void Clique::settle(Waiter& waiter) {
  waiter.until([&] { return is_settled(); }, {.network = true});
}

void Clique::connect(const CommId& id, int size, int rank, Waiter& waiter) {
  {
    const Lock lock = lock_unless_aborted();
    comm_ = gpu_->api().create_comm(id, size, rank, false);
  }
  settle(waiter);
  {
    const Lock lock = lock_unless_aborted();
    gpu_->api().register_memory(comm_, buffer_.get(), buffer_bytes_);
  }
  settle(waiter);
}

void Clique::group(Waiter& waiter, const std::function<void(Api&, Comm, Stream)>& calls) {
  Api& api = gpu_->api();
  Lock lock = lock_unless_aborted();
  api.begin_group();
  try {
    calls(api, comm_, gpu_->stream());
  } catch (const std::exception&) {
    api.end_group();  // The group belongs to the thread, which may go on to use NCCL itself.
    throw;
  }
  api.end_group();
  lock.unlock();
  settle(waiter);
}

void Clique::check() {
  const Lock lock(mutex_, std::try_to_lock);
  if (!lock || comm_ == nullptr) return;
  const OnGpu on_gpu(gpu_->api(), gpu_->index());
  gpu_->api().is_settled(comm_);
}

// An abort would drop sends that a slower peer has yet to take. A rank that leaves first must not
// wait for ever for the others, though, so it lets the call go on behind it.
void Clique::close() {
  Lock lock(mutex_);
  aborted_ = true;
  if (comm_ == nullptr) return;
  std::packaged_task<void()> destroy(
      [gpu = gpu_, buffer = buffer_, comm = std::exchange(comm_, nullptr)] {
        clean_up_on(gpu->api(), gpu->index(), [&] { gpu->api().destroy(comm); });
      });
  lock.unlock();
  const std::future<void> destroyed = destroy.get_future();
  std::thread thread(std::move(destroy));
  if (destroyed.wait_for(kLongestClose) == std::future_status::ready) return thread.join();
  thread.detach();
}

void Clique::abort(const std::string& reason) noexcept {
  const Lock lock(mutex_);
  // A launch may meet the abort before its engine has heard of the failure, and report first.
  if (!aborted_ && !reason.empty()) why_aborted_ = ", since " + reason;
  aborted_ = true;
  if (comm_ == nullptr) return;
  clean_up_on(gpu_->api(), gpu_->index(),
              [&] { gpu_->api().abort(std::exchange(comm_, nullptr)); });
}

}  // namespace ringfuse::cuda
