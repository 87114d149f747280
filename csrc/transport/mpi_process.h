#pragma once

#include "core/clock.h"
#include "ringfuse/membership.h"
#include "transport/mpi_abi.h"

// What MPI keeps for the whole process, and so outlives any one transport.
namespace ringfuse::mpi {

// Throws `Error` unless `status` is a success.
void check(int status, const char* call);
bool finalized();

// Finalizes at exit too. Ends the process if the other ranks have not come within `patience`, since
// nothing else ends that call.
void initialise(bool request_threads, Duration patience);

// Collective among the members. If they are all ranks, throws when one has reached the end of its
// program instead, or has not answered within `patience`.
MPI_Comm make_communicator(const Membership& membership, Duration patience);

// From now on nothing waits for the other ranks, not even the exit.
void note_failure() noexcept;

}  // namespace ringfuse::mpi
