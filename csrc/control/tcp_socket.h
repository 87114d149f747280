#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "control/socket.h"

namespace ringfuse {

// Where a rank listens: IPv4, in network byte order, with unused addresses zero.
struct TcpEndpoint {
  std::array<std::uint32_t, 16> addresses;
  std::uint16_t port;
};

// Equal for two processes that reach each other over loopback.
std::uint64_t network_stack_id();

FileDescriptor listen_on_tcp(bool loopback_only, TcpEndpoint& endpoint);

// Tries each of the endpoint's addresses until one answers the greeting with `welcome`. Empty if
// none does. The link breaks within a minute if the other host falls silent.
FileDescriptor call_over_tcp(const TcpEndpoint& endpoint, bool over_loopback, const Secret& secret,
                             int own_rank, const Secret& welcome, TimePoint deadline);

void watch_for_silence(const FileDescriptor& socket);

// "10.0.0.1:4000, 10.1.0.1:4000"
std::string describe(const TcpEndpoint& endpoint);

}  // namespace ringfuse
