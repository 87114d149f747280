#pragma once

#include <map>
#include <memory>

#include "core/clock.h"
#include "core/os/file_descriptor.h"
#include "transport/transport.h"

namespace ringfuse {

// A rank that has gone is first reported by the control plane, which knows why it went and which
// rounds can still finish. A request that involves it waits so long for that, and then throws.
inline constexpr Duration kPatienceWithLostPeer = std::chrono::seconds(3);

// Over one connected socket for each other rank. It has no thread: bytes move inside its calls.
std::unique_ptr<Transport> make_tcp_transport(int rank, std::map<int, FileDescriptor> sockets,
                                              Duration patience = kPatienceWithLostPeer);

}  // namespace ringfuse
