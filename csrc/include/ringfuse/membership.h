#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace ringfuse {

/// How the ranks of a job that has no MPI tell each other where they listen.
struct Rendezvous {
  int rank = 0;
  int size = 1;
  /// Every rank passes as many bytes, and gets those of all ranks, joined in rank order. Whoever
  /// can read them can join the job, unless the ranks also share a `RINGFUSE_SECRET`.
  std::function<std::string(const std::string&)> allgather;
};

/// Which processes make up a job. At most one is set; with none, it is all that the launcher
/// started.
struct Membership {
  /// Some of the launcher's ranks, in their new order. Only they take part.
  std::vector<int> ranks;
  /// The ranks of an MPI communicator, as `MPI_Comm_c2f` gives it.
  std::optional<int> mpi_communicator;
  /// Whoever comes to this rendezvous. They talk over TCP.
  std::optional<Rendezvous> rendezvous;
};

}  // namespace ringfuse
