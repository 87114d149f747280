#pragma once

#include "collectives/context.h"

namespace ringfuse {

// Times a few allreduces, and fits to them the part of the model that these ranks use. Every rank
// gets the same result. Collective.
CostModel calibrate(Context& context);

}  // namespace ringfuse
