#pragma once

#include <memory>
#include <vector>

#include "transport/transport.h"

namespace ringfuse {

// One transport for each rank of a job whose ranks are threads. Nothing is buffered: a send
// completes only when it is received, the least that MPI promises.
std::vector<std::unique_ptr<Transport>> make_in_process_transports(int size);

}  // namespace ringfuse
