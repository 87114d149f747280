#pragma once

#include "kernels/reduce.h"

namespace ringfuse {

// The two halves of `reduce`. `count` is in scalars: two for a complex element.
void dispatch_floats(const Reduction& reduction, Sources sources, Results results,
                     std::size_t count);
void dispatch_integers(const Reduction& reduction, Sources sources, Results results,
                       std::size_t count);

}  // namespace ringfuse
