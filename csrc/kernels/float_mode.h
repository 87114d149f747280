#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace ringfuse {

// Rounds to nearest and keeps subnormals for a scope. Frameworks turn flush-to-zero on for some
// threads, and ranks must get the same bits whichever thread does the work.
class DefaultFloatMode {
 public:
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

#if defined(__x86_64__)
  DefaultFloatMode() : saved_(_mm_getcsr()) {
    if ((saved_ & kModeBits) != 0) _mm_setcsr(saved_ & ~kModeBits);
  }
  ~DefaultFloatMode() {
    if ((saved_ & kModeBits) != 0) _mm_setcsr(saved_);
  }

 private:
  // MXCSR's flush-to-zero, rounding control and denormals-are-zero.
  static constexpr unsigned kModeBits = 0x8000 | 0x6000 | 0x0040;
  unsigned saved_;
#else
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

}  // namespace ringfuse
