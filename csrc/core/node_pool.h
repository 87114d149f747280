#pragma once

#include <array>
#include <cstddef>
#include <memory_resource>
#include <utility>

namespace ringfuse {

// Memory for the nodes of a container, which it keeps for reuse. The standard pools search their
// chunks at each release, which costs more than the container's own work. Not thread-safe.
class NodePool final : public std::pmr::memory_resource {
  struct Free {
    Free* next;
  };
  static constexpr std::size_t kGrain = alignof(std::max_align_t);
  static constexpr std::size_t kLargestNode = 256;

  static std::size_t grains_in(std::size_t bytes) { return (bytes + kGrain - 1) / kGrain; }

  void* do_allocate(std::size_t bytes, std::size_t /*alignment*/) override {
    if (bytes > kLargestNode) return ::operator new(bytes);
    Free*& first = free_[grains_in(bytes)];
    if (first == nullptr) return fresh_.allocate(grains_in(bytes) * kGrain);
    return std::exchange(first, first->next);
  }
  void do_deallocate(void* node, std::size_t bytes, std::size_t /*alignment*/) override {
    if (bytes > kLargestNode) return ::operator delete(node);
    Free*& first = free_[grains_in(bytes)];
    first = new (node) Free{first};
  }
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }

  std::array<Free*, kLargestNode / kGrain + 1> free_{};
  std::pmr::monotonic_buffer_resource fresh_;
};

}  // namespace ringfuse
