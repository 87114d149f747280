#pragma once

#include <mpi.h>

#include "ringfuse/membership.h"

// What MPI keeps for the whole process, and so outlives any one transport.
namespace ringfuse::mpi {

// Throws `Error` unless `status` is a success.
void check(int status, const char* call);
bool finalized();

// Unless somebody else has. Finalizes at exit only in that case.
void initialise_once(bool request_threads);

// Collective among the members. If they are all ranks, throws when one has reached the end of its
// program instead.
MPI_Comm make_communicator(const Membership& membership);

// From now on nothing waits for the other ranks, not even the exit.
void note_failure() noexcept;

}  // namespace ringfuse::mpi
