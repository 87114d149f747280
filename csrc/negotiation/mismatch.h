#pragma once

#include <string>

#include "collectives/context.h"
#include "ops/operation.h"

namespace ringfuse {

// Says what the ranks' versions of an operation disagree on. Collective.
std::string explain_mismatch(Context& context, const Operation& operation);

}  // namespace ringfuse
