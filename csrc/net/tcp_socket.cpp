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
#include <cstring>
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

constexpr IpAddress kLoopback{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 127, 0, 0, 1};
constexpr std::size_t kIpv4Offset = 12;

bool is_ipv4(const IpAddress& address) {
  return std::equal(address.begin(), address.begin() + kIpv4Offset, kLoopback.begin());
}

union SocketAddress {
  sockaddr any;
  sockaddr_in v4;
  sockaddr_in6 v6;

  [[nodiscard]] socklen_t length() const {
    return any.sa_family == AF_INET ? sizeof v4 : sizeof v6;
  }
};

SocketAddress socket_address(const IpAddress& address, std::uint16_t port) {
  SocketAddress result{.v6 = {.sin6_family = AF_INET6, .sin6_port = port}};
  if (is_ipv4(address)) {
    result.v4 = {.sin_family = AF_INET, .sin_port = port};
    std::memcpy(&result.v4.sin_addr, &address[kIpv4Offset], sizeof result.v4.sin_addr);
  } else {
    std::memcpy(&result.v6.sin6_addr, address.data(), address.size());
  }
  return result;
}

IpAddress address_in(const sockaddr* generic) {
  IpAddress address = kLoopback;
  const auto* socket = reinterpret_cast<const SocketAddress*>(generic);
  if (generic->sa_family == AF_INET) {
    std::memcpy(&address[kIpv4Offset], &socket->v4.sin_addr, sizeof socket->v4.sin_addr);
  } else {
    std::memcpy(address.data(), &socket->v6.sin6_addr, address.size());
  }
  return address;
}

struct Interface {
  [[nodiscard]] bool is_on_link(const IpAddress& other) const {
    for (std::size_t i = 0; i < other.size(); ++i) {
      if (((address[i] ^ other[i]) & mask[i]) != 0) return false;
    }
    return is_ipv4(address) == is_ipv4(other);
  }

  IpAddress address;
  IpAddress mask;
  std::string name;
};

// IPv4 first. A link-local address is of no use without the caller's interface.
std::vector<Interface> external_interfaces() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) throw Error(with_errno("cannot list the network interfaces"));
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  std::vector<Interface> interfaces;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family ||
          (entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP) {
        continue;
      }
      const IpAddress address = address_in(entry->ifa_addr);
      if (address[0] == 0xfe && (address[1] & 0xc0) == 0x80) continue;
      interfaces.push_back({address, address_in(entry->ifa_netmask), entry->ifa_name});
    }
  }
  return interfaces;
}

// Addresses on one of our own subnets come first. One that this host has too, as with a container
// bridge, cannot lead to the peer.
std::vector<IpAddress> candidates(const TcpEndpoint& endpoint) {
  const std::vector<Interface> own = external_interfaces();
  std::vector<IpAddress> addresses;
  for (const IpAddress& address : endpoint.addresses) {
    const bool is_own = std::ranges::find(own, address, &Interface::address) != own.end();
    const bool has_family = std::ranges::any_of(
        own, [&](const Interface& mine) { return is_ipv4(mine.address) == is_ipv4(address); });
    if (address != IpAddress() && !is_own && has_family) addresses.push_back(address);
  }
  std::ranges::stable_partition(addresses, [&](const IpAddress& address) {
    return std::ranges::any_of(own,
                               [&](const Interface& mine) { return mine.is_on_link(address); });
  });
  return addresses;
}

void set_option(const FileDescriptor& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof value);
}

// Accepted sockets inherit the listener's options.
FileDescriptor open_socket(int family) {
  FileDescriptor result(socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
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
                    "', but this host has no such interface with an external address"));
  }
  return interfaces;
}

FileDescriptor connect_to(const SocketAddress& address) {
  FileDescriptor caller = open_socket(address.any.sa_family);
  if (connect(caller.get(), &address.any, address.length()) != 0 &&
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
  for (const Interface& interface : external_interfaces()) {
    for (const std::uint8_t byte : interface.address) id.add(std::uint64_t{byte});
  }
  return id.value();
}

FileDescriptor listen_on_tcp(bool loopback_only, TcpEndpoint& endpoint,
                             const std::string& interfaces) {
  const auto offered = loopback_only ? std::vector<Interface>() : interfaces_named(interfaces);
  const bool has_ipv6 = !offered.empty() && !is_ipv4(offered.back().address);
  SocketAddress address = socket_address(has_ipv6 ? IpAddress() : kLoopback, 0);
  if (!has_ipv6 && !loopback_only) address.v4.sin_addr.s_addr = htonl(INADDR_ANY);
  FileDescriptor listener = open_socket(address.any.sa_family);
  if (has_ipv6) set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  socklen_t length = address.length();
  if (bind(listener.get(), &address.any, length) != 0 || listen(listener.get(), SOMAXCONN) != 0 ||
      getsockname(listener.get(), &address.any, &length) != 0) {
    throw Error(with_errno("cannot listen on a TCP port"));
  }
  endpoint = {{}, has_ipv6 ? address.v6.sin6_port : address.v4.sin_port};
  for (std::size_t i = 0; i < std::min(offered.size(), endpoint.addresses.size()); ++i) {
    endpoint.addresses[i] = offered[i].address;
  }
  return listener;
}

FileDescriptor call_over_tcp(const TcpEndpoint& endpoint, bool over_loopback, const Secret& secret,
                             int own_rank, TimePoint deadline) {
  for (const IpAddress& address :
       over_loopback ? std::vector<IpAddress>{kLoopback} : candidates(endpoint)) {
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

bool uses_bbr(const FileDescriptor& socket) {
  std::array<char, 16> name{};  // TCP_CA_NAME_MAX
  socklen_t length = name.size();
  getsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, name.data(), &length);
  return std::string_view(name.data(), name.size()).starts_with("bbr");
}

std::string describe(const TcpEndpoint& endpoint) {
  std::string text;
  for (const IpAddress& address : endpoint.addresses) {
    if (address == IpAddress()) break;
    const bool ipv4 = is_ipv4(address);
    std::array<char, INET6_ADDRSTRLEN> name{};
    inet_ntop(ipv4 ? AF_INET : AF_INET6, &address[ipv4 ? kIpv4Offset : 0], name.data(),
              name.size());
    text += cat(text.empty() ? "" : ", ", ipv4 ? name.data() : cat('[', name.data(), ']'), ':',
                ntohs(std::uint16_t(endpoint.port)));
  }
  return text.empty() ? "no address" : text;
}

}  // namespace ringfuse
