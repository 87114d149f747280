#pragma once

#include <string>
#include <vector>

#include "bench/race.h"
#include "ringfuse/communicator.h"

// Times float32 sums beside `MPI_Allreduce` on `MPI_COMM_WORLD`. All of these are collective.
namespace ringfuse::bench {

std::string mpi_library();

// One tensor: "ringfuse" and "mpi".
Timings time_allreduce(Communicator& communicator, std::size_t count, bool in_place);

// Many tensors, in place: `gradient_calls`, and "mpi", which makes one call for each.
Timings time_gradients(Communicator& communicator, const std::vector<std::size_t>& counts);

}  // namespace ringfuse::bench
