#pragma once

#include <memory>

#include "core/settings.h"
#include "ringfuse/membership.h"
#include "transport/transport.h"

namespace ringfuse {

// Connects every rank to every other. Collective. No port stays open afterwards.
std::unique_ptr<Transport> open_tcp_transport(const Rendezvous& rendezvous,
                                              const Settings& settings);

}  // namespace ringfuse
