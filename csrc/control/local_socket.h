#pragma once

#include <string>

#include "control/socket.h"

namespace ringfuse {

// Unix sockets in the abstract namespace: they leave no file, and only this host can reach them.
FileDescriptor listen_locally(const Secret& address);
// Empty if nothing on this host listens there.
FileDescriptor connect_locally(const Secret& address);
FileDescriptor connect_locally(const std::string& name);

}  // namespace ringfuse
