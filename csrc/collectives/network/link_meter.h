#pragma once

#include <array>
#include <cstdint>
#include <limits>

#include "collectives/context.h"
#include "core/clock.h"

namespace ringfuse {

// Sets the pacing from the job's own large transfers, so it sends no bulk of its own.
class LinkMeter {
 public:
  // Follows a transfer whose size, `bytes`, all ranks know alike. At times it is collective.
  void note(Context& context, std::size_t bytes, Traffic traffic, Duration took);

 private:
  static constexpr double kUnknown = std::numeric_limits<double>::infinity();

  void agree(Context& context);

  std::uint64_t transfers_ = 0;
  // A busy rank makes a link seem slower, but never faster, so these are the best that were seen.
  double rate_ = 0;  // Since the ranks last agreed.
  double delay_ = kUnknown;
  std::array<double, 3> shared_{};
};

}  // namespace ringfuse
