#pragma once

#include "ringfuse/export.h"

namespace ringfuse {

// A child inherits the launcher's variables, and would wait for ever to join as the same rank. So
// this marks the process as that rank, and throws if an ancestor has the mark.
RINGFUSE_API void claim_rank();

}  // namespace ringfuse
