#include "cuda/clique.h"

#include <exception>
#include <future>
#include <thread>
#include <utility>

namespace ringfuse::cuda {
namespace {

using namespace std::chrono_literals;

constexpr Duration kLongestClose = 10s;

// For the calls of NCCL that wait for other ranks, and that nothing can break into. If
// `wait(future)` gives up or throws, the call goes on behind.
template <class Wait>
void call_aside(std::function<void()> call, Wait wait) {
  std::packaged_task<void()> task(std::move(call));
  std::future<void> ended = task.get_future();
  std::thread thread(std::move(task));
  try {
    if (!wait(ended)) return thread.detach();
  } catch (...) {
    thread.detach();
    throw;
  }
  thread.join();
  ended.get();
}

}  // namespace

Clique::Clique(std::shared_ptr<Gpu> gpu, const Settings& settings)
    : gpu_(std::move(gpu)),
      buffer_bytes_(settings.gpu_buffer_bytes),
      buffer_(gpu_->fusion_buffer(buffer_bytes_)),
      abort_grace_(settings.gpu_abort_grace) {}

void Clique::throw_if_aborted() const {
  if (aborted_) throw Error("its NCCL communicator was aborted" + why_aborted_);
}

bool Clique::adopt(Comm comm) {
  const Lock lock(mutex_);
  if (!aborted_) comm_ = comm;
  return !aborted_;
}

void Clique::connect(const CommId& id, int size, int rank, Waiter& waiter) {
  // It may never return, so it keeps none of the GPU's memory alive.
  const auto create = [=, api = gpu_->shared_api(), gpu = gpu_->index(), weak = weak_from_this()] {
    const OnGpu on_gpu(*api, gpu);
    Comm comm = api->create_comm(id, size, rank, true);
    const std::shared_ptr<Clique> self = weak.lock();
    if (!self || !self->adopt(comm)) api->abort(comm);
  };
  call_aside(create, [&](const std::future<void>& ended) {
    return waiter.until([&] { return ended.wait_for(0s) == std::future_status::ready; },
                        {.polls = true});
  });
}

void Clique::group(const std::function<void(Api&, Comm)>& calls) {
  Api& api = gpu_->api();
  Lock lock(mutex_);
  throw_if_aborted();
  api.begin_group();
  std::exception_ptr failure;
  try {
    calls(api, comm_);
  } catch (const std::exception&) {
    failure = std::current_exception();  // The group belongs to the thread, so it must still end.
  }
  launching_ = true;
  lock.unlock();
  try {
    api.end_group();
  } catch (const Error&) {
    if (!failure) failure = std::current_exception();
  }
  lock.lock();
  launching_ = false;
  launch_ended_.notify_all();
  throw_if_aborted();
  if (failure) std::rethrow_exception(failure);
}

void Clique::check() {
  const Lock lock(mutex_, std::try_to_lock);
  if (!lock || comm_ == nullptr) return;
  const OnGpu on_gpu(gpu_->api(), gpu_->index());
  gpu_->api().check_comm(comm_);
}

// An abort would drop sends that a slower peer has yet to take. A rank that leaves first must not
// wait for ever for the others, though.
void Clique::close() {
  Lock lock(mutex_);
  aborted_ = true;
  if (comm_ == nullptr) return;
  const auto destroy = [gpu = gpu_, comm = std::exchange(comm_, nullptr)] {
    clean_up_on(gpu->api(), gpu->index(), [&] { gpu->api().destroy(comm); });
  };
  lock.unlock();
  call_aside(destroy, [](const std::future<void>& ended) {
    return ended.wait_for(kLongestClose) == std::future_status::ready;
  });
}

void Clique::abort(const std::string& reason) noexcept {
  Lock lock(mutex_);
  // A launch may meet the abort before its engine has heard of the failure, and report first.
  if (!aborted_ && !reason.empty()) why_aborted_ = ", since " + reason;
  aborted_ = true;
  // The abort frees what a launch uses. But one that waits for a peer ends in no other way.
  launch_ended_.wait_for(lock, abort_grace_, [&] { return !launching_; });
  if (comm_ == nullptr) return;
  Comm comm = std::exchange(comm_, nullptr);
  lock.unlock();
  clean_up_on(gpu_->api(), gpu_->index(), [&] { gpu_->api().abort(comm); });
}

}  // namespace ringfuse::cuda
