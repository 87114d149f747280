#pragma once

#include <string>

#include "core/settings.h"
#include "ringfuse/export.h"
#include "ringfuse/membership.h"
#include "transport/transport.h"

namespace ringfuse {

// All that calls MPI. There is a module for each of its binary interfaces.
struct MpiModule {
  std::unique_ptr<Transport> (*open_transport)(const Settings& settings, const Membership& members);

  // For benchmarks. The reductions are MPI's own, over `MPI_COMM_WORLD`.
  std::string (*library_version)();
  void (*sum_floats)(const void* input, void* output, int count);
  double (*sum_of)(double value);
  double (*largest_of)(double value);
};

}  // namespace ringfuse

extern "C" RINGFUSE_API const ringfuse::MpiModule* ringfuse_mpi_module();
