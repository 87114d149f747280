#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "collectives/context.h"
#include "collectives/network/link_meter.h"
#include "core/settings.h"
#include "exec/gpu/gpu_executor.h"
#include "exec/quantizer.h"
#include "negotiation/rounds.h"
#include "ops/observer.h"
#include "ops/plan.h"

namespace ringfuse {

// Runs agreed operations.
class Executor {
 public:
  using Complete = std::function<void(const OperationPtr&)>;

  Executor(Context& context, GpuExecutor& gpu, const Settings& settings, Observer& observer,
           Complete complete);

  // Whether an allreduce of this size should travel in a round's header, so that agreeing on it
  // also moves it.
  [[nodiscard]] bool fits_header(std::size_t bytes, const Reduction& reduction) const {
    return bytes < header_limit_ && (!spans_hosts_ || HostSums::suits(context_, reduction));
  }
  // Whether everything that this rank is about to publish is one such batch.
  bool plan_for_header(std::vector<OperationPtr>& operations);
  Payload pack_into_header(const Rounds& rounds);
  // Finishes that batch, after a round with equal digests.
  void run_from_headers(Rounds& rounds);

  // Measures the costs that algorithms are chosen by. Collective.
  void tune();

  // Runs and completes all of `operations`. Collective.
  void run(std::vector<OperationPtr>& operations);

 private:
  void shape_outputs(std::span<const OperationPtr> operations);
  void run_on_gpus();
  Route transfer(const Batch& batch);
  void find_last_to_join(Operation& join);
  void finish(const Batch& batch, Route route);

  Context& context_;
  GpuExecutor& gpu_;
  std::uint64_t fusion_threshold_;
  bool spans_hosts_;
  bool measures_link_;
  Observer& observer_;
  Complete complete_;
  std::vector<Batch> batches_;
  std::size_t header_limit_;
  Quantizer quantizer_;
  LinkMeter link_meter_;
};

}  // namespace ringfuse
