#pragma once

#include <cstdint>
#include <memory_resource>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core/node_pool.h"
#include "ops/operation.h"

namespace ringfuse {

// A rank's named operations, by key. The ranks can pair only one operation of a name at a time. The
// program does not wait for a refused call, so a later one of that name queues behind it.
class NameTable {
 public:
  // Whether the program has yet to learn that an operation of that name is complete.
  [[nodiscard]] bool is_taken(std::uint64_t key) const {
    const auto found = names_.find(key);
    return found != names_.end() && found->second.taken;
  }
  [[nodiscard]] bool is_unused(std::uint64_t key) const {
    return names_.empty() || !names_.contains(key);
  }

  // Returns false if the operation has to wait for its turn.
  bool add(const OperationPtr& operation) {
    Name& name = names_[operation->key];
    name.taken |= !operation->refused;
    if (!std::exchange(name.running, true)) return true;
    name.queue.push_back(operation);
    return false;
  }

  // Returns the operation whose turn it is now, if there is one.
  OperationPtr complete(const Operation& operation) {
    const auto found = names_.find(operation.key);
    if (found == names_.end()) return nullptr;
    Name& name = found->second;
    if (!operation.refused) completed_.push_back(operation.key);
    if (name.queue.empty()) {
      name.running = false;
      if (!name.taken) names_.erase(found);
      return nullptr;
    }
    OperationPtr next = std::move(name.queue.front());
    name.queue.erase(name.queue.begin());
    return next;
  }

  // Holding a name until a wait or poll returns makes its reuse an error whatever the timing.
  void release_completed() {
    for (const std::uint64_t key : completed_) {
      const auto found = names_.find(key);
      found->second.taken = false;
      if (!found->second.running) names_.erase(found);
    }
    completed_.clear();
  }

  // When the rounds are over. Appends the operations that never had their turn.
  void abandon(std::vector<OperationPtr>& operations) {
    for (const auto& [key, name] : names_) {
      operations.insert(operations.end(), name.queue.begin(), name.queue.end());
    }
    names_.clear();
    completed_.clear();
  }

 private:
  struct Name {
    bool taken = false;
    bool running = false;
    std::vector<OperationPtr> queue;
  };

  NodePool pool_;
  std::pmr::unordered_map<std::uint64_t, Name> names_{&pool_};
  std::vector<std::uint64_t> completed_;
};

}  // namespace ringfuse
