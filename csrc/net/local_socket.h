#pragma once

#include <string>

#include "net/socket.h"

namespace ringfuse {

// Unix sockets in the abstract namespace: they leave no file, and only this host can reach them.
FileDescriptor listen_locally(const Secret& address);
FileDescriptor listen_locally(const std::string& name);
// Empty if nothing on this host listens there.
FileDescriptor connect_locally(const Secret& address);
FileDescriptor connect_locally(const std::string& name);

// A name that is held for as long as the socket is open, and takes no callers.
FileDescriptor bind_locally(const std::string& name);
bool is_bound_locally(const std::string& name);

// Of the process at the other end. Both are false unless the socket is a Unix one.
bool peer_is_same_user(int socket);
bool peer_is_stopped(int socket);

}  // namespace ringfuse
