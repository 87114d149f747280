#pragma once

#include <cstdint>
#include <span>

#include "collectives/algorithm.h"
#include "engine/operation.h"
#include "engine/plan.h"

namespace ringfuse {

// Told what the engine does, as it does it. Calls come from the hot path and must be quick.
// `on_submit` comes from any thread; the others never overlap each other.
class Observer {
 public:
  virtual ~Observer() = default;

  virtual void on_submit(const OperationPtr& operation) = 0;
  // This rank has published work that needs its peers, and does until the next agreement.
  virtual void on_wait_begin() = 0;
  // A round has concluded, and all ranks have these operations.
  virtual void on_agreement(std::uint64_t round, std::span<const OperationPtr> operations) = 0;
  virtual void on_transfer_begin() = 0;
  virtual void on_transfer_end(const Batch& batch, Route route) = 0;
  // With or without an error, and with or without having been agreed.
  virtual void on_complete(const OperationPtr& operation) = 0;
};

}  // namespace ringfuse
