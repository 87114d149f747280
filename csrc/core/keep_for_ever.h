#pragma once

#include <atomic>
#include <memory>

namespace ringfuse {

// For whatever owns memory that MPI or a GPU may still touch, with no telling when that ends. The
// list keeps leak checkers quiet, and has no lock that a fork could leave locked.
inline void keep_for_ever(std::shared_ptr<void> owner) {
  struct Kept {
    std::shared_ptr<void> owner;
    Kept* next;
  };
  static std::atomic<Kept*> last{nullptr};
  auto* kept = new Kept{std::move(owner), nullptr};
  kept->next = last.exchange(kept);
}

}  // namespace ringfuse
