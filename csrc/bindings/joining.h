#pragma once

#include "bindings/collectives.h"

namespace ringfuse::bindings {

// The ways to make a communicator, and what each led to.
void bind_joining(CommunicatorClass& communicator);

}  // namespace ringfuse::bindings
