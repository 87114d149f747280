#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "net/socket.h"

namespace ringfuse {

// IPv6, or IPv4 mapped into it.
using IpAddress = std::array<std::uint8_t, 16>;

// Where a rank listens, in network byte order. Unused addresses are zero.
struct TcpEndpoint {
  std::array<IpAddress, 16> addresses;
  std::uint32_t port;
};

// Equal for two processes that reach each other over loopback.
std::uint64_t network_stack_id();

// `interfaces` names those whose addresses go in the endpoint, with commas between; empty for all.
FileDescriptor listen_on_tcp(bool loopback_only, TcpEndpoint& endpoint,
                             const std::string& interfaces = {});

// Tries each of the endpoint's addresses until one proves that it knows `secret` too. Empty if
// none does.
FileDescriptor call_over_tcp(const TcpEndpoint& endpoint, bool over_loopback, const Secret& secret,
                             int own_rank, TimePoint deadline);

// Makes the link break within a minute if the other host falls silent. Only for a link that is
// always read: a full buffer counts as silence.
void watch_for_silence(const FileDescriptor& socket);

// Whether its congestion control is a version of BBR, which spaces out packets with a timer.
bool uses_bbr(const FileDescriptor& socket);

// "10.0.0.1:4000, 10.1.0.1:4000"
std::string describe(const TcpEndpoint& endpoint);

}  // namespace ringfuse
