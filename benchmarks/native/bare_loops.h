#pragma once

#include <mpi.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <span>

namespace ringfuse::bench {

// Yardsticks for an in-place float32 sum between two processes of one host: loops with no queue, no
// checks and no handling of failure. All of it is collective.
class BareLoops {
 public:
  explicit BareLoops(std::size_t shared_count) : shared_count_(shared_count) {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    void* base = nullptr;
    MPI_Aint bytes = 0;
    int unit = 0;
    MPI_Win_allocate_shared(MPI_Aint(kPage + sizeof(Side) + shared_count * sizeof(float)), 1,
                            MPI_INFO_NULL, MPI_COMM_WORLD, &base, &window_);
    mine_ = side_at(base);
    MPI_Win_shared_query(window_, 1 - rank_, &bytes, &unit, &base);
    theirs_ = side_at(base);
    mine_->tick = 0;
    MPI_Barrier(MPI_COMM_WORLD);
  }
  BareLoops(const BareLoops&) = delete;
  BareLoops& operator=(const BareLoops&) = delete;
  ~BareLoops() { MPI_Win_free(&window_); }

  // Private memory passes through a shared window, a slice at a time.
  void staged(std::span<float> values) {
    for (std::size_t at = 0; at < values.size(); at += kSlice) {
      const std::size_t count = std::min(kSlice, values.size() - at);
      const std::size_t turn = turns_++ % 2;
      float* __restrict own = values.data() + at;
      std::memcpy(mine_->windows[turn].data(), own, count * sizeof(float));
      barrier();
      const float* __restrict other = theirs_->windows[turn].data();
      for (std::size_t i = 0; i < count; ++i) own[i] += other[i];
    }
  }

  [[nodiscard]] std::span<float> shared() const { return {data_of(mine_), shared_count_}; }

  // Sums `shared()`, whose length is even, where it lies.
  void zero_copy() {
    const std::size_t half = shared_count_ / 2;
    barrier();
    float* __restrict own = data_of(mine_) + rank_ * half;
    float* __restrict other = data_of(theirs_) + rank_ * half;
    for (std::size_t i = 0; i < half; ++i) own[i] = other[i] = own[i] + other[i];
    barrier();
  }

 private:
  static constexpr std::size_t kPage = 4096;
  static constexpr std::size_t kSlice = 16 << 10;

  struct alignas(kPage) Side {
    std::atomic<std::uint64_t> tick;
    alignas(128) std::array<std::array<float, kSlice>, 2> windows;
  };

  static Side* side_at(void* base) {
    const std::size_t padding = -reinterpret_cast<std::uintptr_t>(base) % kPage;
    return reinterpret_cast<Side*>(static_cast<char*>(base) + padding);
  }
  static float* data_of(Side* side) { return reinterpret_cast<float*>(side + 1); }

  void barrier() {
    mine_->tick.store(++ticks_, std::memory_order_release);
    while (theirs_->tick.load(std::memory_order_acquire) < ticks_) {
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
  }

  std::size_t shared_count_;
  int rank_ = 0;
  MPI_Win window_ = MPI_WIN_NULL;
  Side* mine_ = nullptr;
  Side* theirs_ = nullptr;
  std::uint64_t ticks_ = 0;
  std::uint64_t turns_ = 0;
};

}  // namespace ringfuse::bench
