#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "cuda/gpu.h"
#include "shm/waiter.h"

namespace ringfuse::cuda {

// One rank's end of a non-blocking NCCL communicator. One thread at a time launches on it, having
// entered its GPU; any may check it or abort it, which the lock keeps apart from the launches.
class Clique {
 public:
  Clique(std::shared_ptr<Gpu> gpu, std::size_t buffer_bytes);
  Clique(const Clique&) = delete;
  Clique& operator=(const Clique&) = delete;
  ~Clique() { abort(); }

  [[nodiscard]] Gpu& gpu() const { return *gpu_; }
  [[nodiscard]] std::span<std::byte> buffer() const { return {buffer_.get(), buffer_bytes_}; }

  // Collective.
  void connect(const CommId& id, int size, int rank, Waiter& waiter);

  // Makes NCCL calls as one group, and returns once they are on the GPU's stream.
  void group(Waiter& waiter, const std::function<void(Api&, Comm, Stream)>& calls);

  // Throws the error that NCCL has met in the background, if any.
  void check();

  // Once its work has finished: lets the last sends leave, then frees it.
  void close();
  void abort(const std::string& reason = {}) noexcept;

 private:
  using Lock = std::unique_lock<std::mutex>;

  Lock lock_unless_aborted();
  bool is_settled();
  void settle(Waiter& waiter);

  std::shared_ptr<Gpu> gpu_;
  std::size_t buffer_bytes_;
  std::shared_ptr<std::byte> buffer_;
  std::mutex mutex_;
  Comm comm_ = nullptr;
  bool aborted_ = false;
  std::string why_aborted_;
};

}  // namespace ringfuse::cuda
