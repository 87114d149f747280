#pragma once

#include <cstdint>
#include <unordered_map>

#include "collectives/algorithm.h"
#include "ops/plan.h"

namespace ringfuse {

// Runs the batches that have a codec. A tensor's rounding is seeded by its operation's key and by
// how often that has run, which all ranks count alike. So a run repeats, however fusion falls.
class Quantizer {
 public:
  Route transfer(Context& context, const Batch& batch, Codec codec);

  // When keys start again, as those of unnamed operations do after a join.
  void begin_epoch();

 private:
  std::uint64_t seed_of(const Member& member);

  std::uint64_t epoch_ = 0;
  std::unordered_map<std::uint64_t, std::uint64_t> uses_;  // Of tensors with a name.
};

}  // namespace ringfuse
