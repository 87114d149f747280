#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "collectives/context.h"
#include "negotiation/rounds.h"
#include "ops/operation.h"

namespace ringfuse {

// The operations that this rank has published, and those that other ranks have announced. Every
// rank keeps the same table, so each finds the same ones ready with no coordinator.
class ReadinessTable {
 public:
  explicit ReadinessTable(Context& context) : context_(context) {}

  // Takes all of `submitted`, leaving it empty.
  void add(std::vector<OperationPtr>& submitted);

  [[nodiscard]] const Digest& digest() const { return digest_; }
  // Whether this rank has announced something that waits for others.
  [[nodiscard]] bool waits_for_peers() const { return own_entries_ > 0; }
  // Whether others have announced something that this rank has not.
  [[nodiscard]] bool peers_wait() const { return entries_.size() > own_entries_; }
  // Whether one of this rank's operations could launch on a GPU straight after agreement.
  [[nodiscard]] bool has_launch_without_vote() const;
  // Published, and not yet announced one by one.
  [[nodiscard]] std::vector<OperationPtr>& fresh() { return fresh_; }

  // For a round with equal digests: all of this rank's operations are ready.
  void take_all(std::vector<OperationPtr>& ready);

  // For any other round: announces the fresh operations, and takes those that every rank now has
  // or has joined. One that cannot run comes with its error set. Collective.
  void reconcile(std::vector<OperationPtr>& ready);

 private:
  struct Entry {
    std::uint64_t signature;
    std::vector<bool> announced;  // By rank.
    int ranks = 0;
    bool mismatched = false;
    bool needs_vote = false;
    OperationPtr mine = nullptr;
  };

  Entry& entry_for(std::uint64_t key, std::uint64_t signature);
  std::vector<std::uint64_t> exchange_announcements();
  [[nodiscard]] bool is_ready(std::uint64_t key) const;
  void stand_in_where_missing(std::span<const std::uint64_t> keys);
  void check(Entry& entry);

  Context& context_;
  std::vector<OperationPtr> fresh_;
  std::unordered_map<std::uint64_t, Entry> entries_;
  std::size_t own_entries_ = 0;
  Digest digest_{};
  std::vector<int> joined_;
  std::uint64_t join_key_ = 0;
};

}  // namespace ringfuse
