#pragma once

#include <memory>

#include "core/settings.h"
#include "ringfuse/membership.h"
#include "transport/transport.h"

namespace ringfuse {

// The transport to the other ranks that this process's launcher started, if it has one.
std::unique_ptr<Transport> open_transport(const Settings& settings,
                                          const Membership& membership = {});

}  // namespace ringfuse
