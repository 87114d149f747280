#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "collectives/context.h"
#include "engine/operation.h"
#include "engine/rounds.h"

namespace ringfuse {

// The operations that this rank has published, and those that other ranks have announced. Every
// rank keeps the same account, so each finds the same ones ready with no coordinator.
class Ledger {
 public:
  // Takes all of `submitted`, leaving it empty.
  void add(std::vector<OperationPtr>& submitted);

  [[nodiscard]] const Digest& digest() const { return digest_; }
  // Whether this rank has announced something that waits for others.
  [[nodiscard]] bool waits_for_peers() const { return own_entries_ > 0; }
  // Whether others have announced something that this rank has not.
  [[nodiscard]] bool peers_wait() const { return entries_.size() > own_entries_; }
  // Published, and not yet announced one by one.
  [[nodiscard]] std::vector<OperationPtr>& fresh() { return fresh_; }

  // For a round with equal digests: all of this rank's operations are ready.
  void take_all(std::vector<OperationPtr>& ready);

  // For any other round: announces the fresh operations, and takes those that every rank now has.
  // One that the ranks disagree on comes with its error set. Collective.
  void reconcile(Context& context, std::vector<OperationPtr>& ready);

 private:
  struct Entry {
    std::uint64_t signature;
    int ranks = 0;
    bool mismatched = false;
    OperationPtr mine = nullptr;
  };

  std::vector<OperationPtr> fresh_;
  std::unordered_map<std::uint64_t, Entry> entries_;
  std::size_t own_entries_ = 0;
  Digest digest_{};
};

}  // namespace ringfuse
