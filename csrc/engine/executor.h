#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "collectives/context.h"
#include "engine/gpu_executor.h"
#include "engine/observer.h"
#include "engine/plan.h"
#include "engine/rounds.h"

namespace ringfuse {

// Runs agreed operations.
class Executor {
 public:
  using Complete = std::function<void(const OperationPtr&)>;

  Executor(Context& context, GpuExecutor& gpu, std::uint64_t fusion_threshold, Observer& observer,
           Complete complete);

  // If everything that this rank is about to publish is one small allreduce batch, packs it into
  // the round's header, so that agreeing on it also moves it. Returns whether it did.
  bool pack_into_header(std::vector<OperationPtr>& operations, const Rounds& rounds);
  // Finishes that batch, after a round with equal digests.
  void run_from_headers(const Rounds& rounds);

  // Runs and completes all of `operations`. Collective.
  void run(std::vector<OperationPtr>& operations);

 private:
  void shape_outputs(std::span<const OperationPtr> operations);
  void run_on_gpus();
  void find_last_to_join(Operation& join);
  void finish(const Batch& batch, Route route);

  Context& context_;
  GpuExecutor& gpu_;
  std::uint64_t fusion_threshold_;
  Observer& observer_;
  Complete complete_;
  std::vector<Batch> batches_;
};

}  // namespace ringfuse
