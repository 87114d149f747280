#pragma once

#include <poll.h>

#include <cstddef>
#include <map>
#include <span>

#include "core/clock.h"
#include "core/os/file_descriptor.h"
#include "net/secret.h"

namespace ringfuse {

// These return false on an error, a closed socket or the deadline. They raise no SIGPIPE.
bool wait_for_socket(const FileDescriptor& socket, short events, TimePoint deadline);
bool wait_for_sockets(std::span<pollfd> sockets, TimePoint deadline);
bool send_all(const FileDescriptor& socket, std::span<const std::byte> bytes);
bool receive_all(const FileDescriptor& socket, std::span<std::byte> bytes, TimePoint deadline);

// Passes a descriptor over a Unix socket. An empty one can be passed too.
bool send_descriptor(const FileDescriptor& socket, const FileDescriptor& descriptor);
FileDescriptor receive_descriptor(const FileDescriptor& socket, TimePoint deadline);

// The first thing that a caller sends on a Unix socket: the secret of the rank that it calls.
bool greet(const FileDescriptor& socket, const Secret& callee_secret, int own_rank);

// Accepts one caller for each of `ranks`, or fewer at the deadline, and drops all that do not know
// `own_secret`.
std::map<int, FileDescriptor> admit(const FileDescriptor& listener, const Secret& own_secret,
                                    std::span<const int> ranks, TimePoint deadline);

}  // namespace ringfuse
