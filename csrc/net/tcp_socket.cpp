#include "net/tcp_socket.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <memory>
#include <vector>

#include "core/hash.h"
#include "core/text.h"
#include "net/tcp_handshake.h"
#include "ringfuse/errors.h"

namespace ringfuse {
namespace {

constexpr std::chrono::seconds kConnectLimit{4};
constexpr int kIdleSeconds = 15;
constexpr int kProbeSeconds = 5;
constexpr int kProbes = 6;

struct Interface {
  std::uint32_t address;
  std::uint32_t mask;
  std::string name;
};

std::vector<Interface> external_interfaces() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) throw Error(with_errno("cannot list the network interfaces"));
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  const auto ipv4 = [](const sockaddr* address) {
    return reinterpret_cast<const sockaddr_in*>(address)->sin_addr.s_addr;
  };
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr != nullptr && entry->ifa_addr->sa_family == AF_INET &&
        (entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP) {
      interfaces.push_back({ipv4(entry->ifa_addr), ipv4(entry->ifa_netmask), entry->ifa_name});
    }
  }
  return interfaces;
}

// Addresses on one of our own subnets come first. One that this host has too, as with a container
// bridge, cannot lead to the peer.
std::vector<std::uint32_t> candidates(const TcpEndpoint& endpoint) {
  const std::vector<Interface> own = external_interfaces();
  const auto any_own = [&](auto matches) { return std::any_of(own.begin(), own.end(), matches); };
  std::vector<std::uint32_t> addresses;
  for (const std::uint32_t address : endpoint.addresses) {
    if (address != 0 && !any_own([&](const Interface& mine) { return mine.address == address; })) {
      addresses.push_back(address);
    }
  }
  std::stable_partition(addresses.begin(), addresses.end(), [&](std::uint32_t address) {
    return any_own(
        [&](const Interface& mine) { return ((mine.address ^ address) & mine.mask) == 0; });
  });
  return addresses;
}

sockaddr_in socket_address(std::uint32_t address, std::uint16_t port) {
  sockaddr_in result{};
  result.sin_family = AF_INET;
  result.sin_addr.s_addr = address;
  result.sin_port = port;
  return result;
}

void set_option(const FileDescriptor& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof value);
}

// Accepted sockets inherit the listener's options.
FileDescriptor open_socket() {
  FileDescriptor result(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!result) throw Error(with_errno("cannot open a TCP socket"));
  set_option(result, IPPROTO_TCP, TCP_NODELAY, 1);
  return result;
}

std::vector<Interface> interfaces_named(const std::string& names) {
  std::vector<Interface> interfaces = external_interfaces();
  if (names.empty()) return interfaces;
  std::erase_if(interfaces, [&](const Interface& interface) {
    return cat(',', names, ',').find(cat(',', interface.name, ',')) == std::string::npos;
  });
  if (interfaces.empty()) {
    throw Error(cat("GLOO_IFACE (or --network-interface) is '", names,
                    "', but this host has no such interface with an external IPv4 address"));
  }
  return interfaces;
}

FileDescriptor connect_to(const sockaddr_in& address) {
  FileDescriptor caller = open_socket();
  if (connect(caller.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 &&
      (errno != EINPROGRESS || !wait_for_socket(caller, POLLOUT, Clock::now() + kConnectLimit))) {
    return {};
  }
  fcntl(caller.get(), F_SETFL, 0);
  return caller;  // If the connection was refused, the first call on it says so.
}

}  // namespace

std::uint64_t network_stack_id() {
  std::string boot_id;
  struct stat network_namespace {};
  if (!(std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id) ||
      stat("/proc/self/ns/net", &network_namespace) != 0) {
    return make_secret()[0];
  }
  Hash id;
  id.add(boot_id).add(network_namespace.st_ino);
  // Virtual machines restored from one snapshot share a boot id.
  for (const Interface& interface : external_interfaces()) id.add(interface.address);
  return id.value();
}

FileDescriptor listen_on_tcp(bool loopback_only, TcpEndpoint& endpoint,
                             const std::string& interfaces) {
  FileDescriptor listener = open_socket();
  sockaddr_in address = socket_address(htonl(loopback_only ? INADDR_LOOPBACK : INADDR_ANY), 0);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  if (bind(listener.get(), generic, length) != 0 || listen(listener.get(), SOMAXCONN) != 0 ||
      getsockname(listener.get(), generic, &length) != 0) {
    throw Error(with_errno("cannot listen on a TCP port"));
  }
  endpoint = {{}, address.sin_port};
  const auto offered = loopback_only ? std::vector<Interface>() : interfaces_named(interfaces);
  for (std::size_t i = 0; i < std::min(offered.size(), endpoint.addresses.size()); ++i) {
    endpoint.addresses[i] = offered[i].address;
  }
  return listener;
}

FileDescriptor call_over_tcp(const TcpEndpoint& endpoint, bool over_loopback, const Secret& secret,
                             int own_rank, TimePoint deadline) {
  for (const std::uint32_t address :
       over_loopback ? std::vector{htonl(INADDR_LOOPBACK)} : candidates(endpoint)) {
    FileDescriptor caller = connect_to(socket_address(address, std::uint16_t(endpoint.port)));
    if (caller && prove_to_callee(caller, secret, own_rank, deadline)) return caller;
  }
  return {};
}

void watch_for_silence(const FileDescriptor& socket) {
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, kIdleSeconds);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, kProbeSeconds);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, kProbes);
  // Probes pause while sent data waits for its acknowledgement.
  set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT,
             1000 * (kIdleSeconds + kProbes * kProbeSeconds));
}

std::string describe(const TcpEndpoint& endpoint) {
  std::string text;
  for (const std::uint32_t address : endpoint.addresses) {
    if (address == 0) break;
    std::array<char, INET_ADDRSTRLEN> dotted{};
    inet_ntop(AF_INET, &address, dotted.data(), dotted.size());
    text += cat(text.empty() ? "" : ", ", dotted.data(), ':', ntohs(std::uint16_t(endpoint.port)));
  }
  return text.empty() ? "no IPv4 address" : text;
}

}  // namespace ringfuse
