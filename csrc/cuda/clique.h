#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "core/settings.h"
#include "cuda/gpu.h"
#include "shm/waiter.h"

namespace ringfuse::cuda {

// One rank's end of a blocking NCCL communicator. One thread at a time launches on it, having
// entered its GPU; any may check it or abort it.
class Clique : public std::enable_shared_from_this<Clique> {
 public:
  Clique(std::shared_ptr<Gpu> gpu, const Settings& settings);
  Clique(const Clique&) = delete;
  Clique& operator=(const Clique&) = delete;
  ~Clique() { abort(); }

  [[nodiscard]] Gpu& gpu() const { return *gpu_; }
  [[nodiscard]] std::span<std::byte> buffer() const {
    return {static_cast<std::byte*>(buffer_.get()), buffer_bytes_};
  }

  // Collective.
  void connect(const CommId& id, int size, int rank, Waiter& waiter);

  // Makes NCCL calls as one group, and returns once they are on their stream.
  void group(const std::function<void(Api&, Comm)>& calls);

  // Throws the error that NCCL has met in the background, if any.
  void check();

  // Once its work has finished: lets the last sends leave, then frees it.
  void close();
  void abort(const std::string& reason = {}) noexcept;

 private:
  using Lock = std::unique_lock<std::mutex>;

  void throw_if_aborted() const;
  bool adopt(Comm comm);

  std::shared_ptr<Gpu> gpu_;
  std::size_t buffer_bytes_;
  std::shared_ptr<void> buffer_;
  Duration abort_grace_;
  std::mutex mutex_;
  std::condition_variable launch_ended_;
  Comm comm_ = nullptr;
  bool launching_ = false;
  bool aborted_ = false;
  std::string why_aborted_;
};

}  // namespace ringfuse::cuda
