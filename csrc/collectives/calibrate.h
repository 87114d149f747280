#pragma once

#include "collectives/context.h"

namespace ringfuse {

// Times a few allreduces, and fits to them the part of `context.costs` that these ranks use. Every
// rank gets the same result. Collective.
void calibrate(Context& context);

}  // namespace ringfuse
