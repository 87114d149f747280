#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "ringfuse/communicator.h"

// Times float32 sums beside `MPI_Allreduce` on `MPI_COMM_WORLD`. All of these are collective.
namespace ringfuse::bench {

struct Timing {
  double microseconds = 0;  // The median over the samples of the slowest rank's time.
  std::int64_t wrong = 0;   // Elements, over all ranks.
};

using Timings = std::map<std::string, Timing>;

std::string mpi_library();

// One tensor: "ringfuse" and "mpi".
Timings time_allreduce(Communicator& communicator, std::size_t count, bool in_place);

// Many tensors, in place: "fused" submits all and then waits, while "unfused" and "mpi" make one
// blocking call for each.
Timings time_gradients(Communicator& communicator, const std::vector<std::size_t>& counts);

}  // namespace ringfuse::bench
