#include "kernels/reduce.h"

#include "core/dtype.h"
#include "kernels/float_mode.h"
#include "kernels/typed.h"

namespace ringfuse {

void reduce(const Reduction& reduction, Sources sources, Results results, std::size_t count) {
  const DefaultFloatMode mode;
  if (is_integer(reduction.dtype)) {
    dispatch_integers(reduction, sources, results, count);
  } else {
    dispatch_floats(reduction, sources, results, is_complex(reduction.dtype) ? 2 * count : count);
  }
}

}  // namespace ringfuse
