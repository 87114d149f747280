#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <memory_resource>
#include <mutex>
#include <string>

#include "core/node_pool.h"
#include "core/overlap.h"
#include "ringfuse/export.h"

namespace ringfuse {

struct Operation;

// The memory that a rank's pending operations read and write. Their slices stream through in no
// fixed order, so one that wrote to another's memory would spoil a result. Thread-safe.
class MemoryClaims : public std::enable_shared_from_this<MemoryClaims> {
  struct Use;
  using Uses = std::pmr::multimap<std::intptr_t, Use>;
  struct Entry {
    Uses* home = nullptr;
    Uses::iterator use;
  };
  struct Use {
    Extent extent;
    const TensorView* strided;  // Null if it fills its extent.
    Operation* operation;       // Null for a blocking call that needs none.
    std::size_t index;
    bool writes;
    Entry earlier;  // Of the same claim, which so needs no list of its own.
  };

 public:
  // Keeps other operations off its memory, until it is destroyed or assigned to.
  class Claim {
   public:
    Claim() = default;
    Claim(Claim&&) noexcept = default;
    Claim& operator=(Claim&& other) noexcept;
    ~Claim();

    explicit operator bool() const { return claims_ != nullptr; }

   private:
    friend class MemoryClaims;
    std::shared_ptr<MemoryClaims> claims_;
    Entry last_;
  };

  // Sets the operation's `claim` and `twin`. Throws `std::invalid_argument` if its tensors overlap
  // each other or a pending operation's, unless they only read. If only abandoned operations are in
  // the way, it claims nothing, and returns one of those to wait for.
  std::shared_ptr<Operation> claim(Operation& operation);
  // For dense tensors. An empty claim means that they overlap something.
  Claim try_claim(const TensorView& input, const TensorView& output);
  // For memory that is copied at once. Throws if an operation writes to it.
  RINGFUSE_API void check_readable(const TensorView& tensor);

  // With one engine and no claim, that engine's lock is enough to keep other operations away.
  void count_engines(int change) { engines_ += change; }
  [[nodiscard]] bool is_idle() const { return engines_ == 1 && uses_ == 0; }

 private:
  template <class Visit>
  void for_each_clash(const Use& use, const TensorView& tensor, Visit visit) const;
  template <class Clash>
  void add(Claim& claim, Use use, const TensorView& tensor, Clash on_clash);
  void count_uses() { uses_.store(apart_.size() + entangled_.size(), std::memory_order_release); }
  static std::string explain(const Use& use, const Use& earlier);

  std::mutex mutex_;
  NodePool pool_;
  Uses apart_{&pool_};      // No two of their extents intersect, so a search looks at few of them.
  Uses entangled_{&pool_};  // The rest, which is searched from end to end.
  std::atomic<std::size_t> uses_{0};
  std::atomic<int> engines_{0};
};

}  // namespace ringfuse
