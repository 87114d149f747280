#pragma once

#include <map>
#include <span>

#include "net/socket.h"

// The two ends of a TCP connection prove to each other that they know the callee's secret, which
// never travels: each signs a challenge that the other made up.
namespace ringfuse {

bool prove_to_callee(const FileDescriptor& socket, const Secret& callee_secret, int own_rank,
                     TimePoint deadline);

// Accepts one caller for each of `ranks`, or fewer at the deadline. Strangers, silent or not, are
// dropped and delay nobody.
std::map<int, FileDescriptor> admit_over_tcp(const FileDescriptor& listener,
                                             const Secret& own_secret, std::span<const int> ranks,
                                             TimePoint deadline);

}  // namespace ringfuse
