#pragma once

#include "transport/mpi_module.h"

namespace ringfuse {

// The module for the MPI that this process has loaded, or else for the one that started it. Throws
// `Error`, with what it tried, if there is none.
RINGFUSE_API const MpiModule& load_mpi();

}  // namespace ringfuse
