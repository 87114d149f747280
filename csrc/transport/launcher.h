#pragma once

#include <cstdint>
#include <memory>

#include "core/settings.h"
#include "ringfuse/export.h"
#include "ringfuse/membership.h"
#include "transport/transport.h"

namespace ringfuse {

// What started this process. `kTorch` is whatever sets torch's variables: torchrun, or an operator
// such as Kubeflow's. `kAgent` is `ringfuse run` without MPI.
enum class Launcher : std::uint8_t { kNone, kTorch, kAgent, kMpi };

RINGFUSE_API Launcher find_launcher();

// The transport to the other ranks that this process's launcher started, if it has one.
std::unique_ptr<Transport> open_transport(const Settings& settings,
                                          const Membership& membership = {});

}  // namespace ringfuse
