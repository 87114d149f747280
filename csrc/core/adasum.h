#pragma once

#include "core/host_device.h"

namespace ringfuse {

// The sums over one tensor that decide how much of a and of b go into adasum(a, b).
struct AdasumDots {
  double ab = 0;
  double aa = 0;
  double bb = 0;

  RINGFUSE_HOST_DEVICE void add(double a, double b) { *this += {a * b, a * a, b * b}; }
  RINGFUSE_HOST_DEVICE void operator+=(const AdasumDots& other) {
    ab += other.ab;
    aa += other.aa;
    bb += other.bb;
  }

  [[nodiscard]] RINGFUSE_HOST_DEVICE double weight_of_a() const { return weight(aa); }
  [[nodiscard]] RINGFUSE_HOST_DEVICE double weight_of_b() const { return weight(bb); }

 private:
  // A vector shorter than the root of the smallest normal double has no direction.
  [[nodiscard]] RINGFUSE_HOST_DEVICE double weight(double squared_norm) const {
    return squared_norm < 0x1p-511 ? 1 : 1 - ab / (2 * squared_norm);
  }
};

}  // namespace ringfuse
