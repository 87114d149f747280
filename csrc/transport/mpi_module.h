#pragma once

#include "ringfuse/export.h"
#include "ringfuse/membership.h"
#include "transport/transport.h"

// The one entry point of the MPI module. The caller owns the result.
extern "C" RINGFUSE_API ringfuse::Transport* ringfuse_open_mpi_transport(
    bool request_threads, const ringfuse::Membership& membership);
