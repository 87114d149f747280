// Preloaded into a job's processes. TensorFlow's servers run any caller's code and listen on every
// interface, whatever address they are given, so only the socket calls can keep strangers out.
//
//   RINGFUSE_ALLOWED_PEERS    the addresses, beside loopback, from which TCP callers are accepted
//   RINGFUSE_LOOPBACK_PORTS   the ports at which a wildcard address means loopback
//   RINGFUSE_GUARD_DAEMONS    if set, only MPI's own programs are guarded, and not their ssh
//                             or srun. A value is the path of a file that gets more addresses
//
// Lists have commas between their items. It needs only libc, since any program may load it.
#include <arpa/inet.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "ringfuse/export.h"

namespace {

// Read at load time, since a program may clear its environment.
const char* const allowed_peers = std::getenv("RINGFUSE_ALLOWED_PEERS");
const char* const loopback_ports = std::getenv("RINGFUSE_LOOPBACK_PORTS");
const char* const daemon_peers_file = std::getenv("RINGFUSE_GUARD_DAEMONS");

// A host's announcement takes another way than its call, and may come a little later.
constexpr int kLooksForAnnouncement = 200;
constexpr useconds_t kMicrosecondsBetweenLooks = 10'000;

union Address {
  sockaddr any;
  sockaddr_in v4;
  sockaddr_in6 v6;
  sockaddr_storage storage;
};

template <class Function>
Function next_definition(const char* name) {
  return reinterpret_cast<Function>(dlsym(RTLD_NEXT, name));
}

template <class Predicate>
bool any_item(std::string_view list, Predicate matches) {
  while (!list.empty()) {
    const std::size_t length = std::min(list.find(','), list.size());
    if (matches(std::string_view(list.begin(), list.begin() + length))) return true;
    list.remove_prefix(std::min(length + 1, list.size()));
  }
  return false;
}

bool has_item(std::string_view list, std::string_view wanted) {
  return any_item(list, [&](std::string_view item) { return item == wanted; });
}

// orterun and orted in Open MPI 4, prte and prted in 5, and those of MPICH's Hydra.
bool is_mpi_launcher() {
  std::array<char, PATH_MAX> path{};
  if (readlink("/proc/self/exe", path.data(), path.size() - 1) <= 0) return true;
  const std::string_view name = basename(path.data());
  return name.starts_with("orte") || name.starts_with("prte") || name.starts_with("mpiexec") ||
         name.starts_with("hydra_");
}

bool is_announced(std::string_view address) {
  const int file =
      daemon_peers_file != nullptr ? open(daemon_peers_file, O_RDONLY | O_CLOEXEC) : -1;
  if (file < 0) return false;
  bool is_found = false;
  for (int look = 0; look < kLooksForAnnouncement && !is_found; ++look) {
    if (look > 0) usleep(kMicrosecondsBetweenLooks);
    const auto size = std::size_t(lseek(file, 0, SEEK_END));
    void* list = mmap(nullptr, size, PROT_READ, MAP_SHARED, file, 0);
    if (list == MAP_FAILED) continue;
    is_found = has_item({static_cast<const char*>(list), size}, address);
    munmap(list, size);
  }
  close(file);
  return is_found;
}

// A dual-stack socket shows an IPv4 address as an IPv6 one.
Address unmapped(const Address& address) {
  if (address.any.sa_family != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&address.v6.sin6_addr)) {
    return address;
  }
  Address plain{.v4 = {.sin_family = AF_INET, .sin_port = address.v6.sin6_port}};
  plain.v4.sin_addr.s_addr = address.v6.sin6_addr.s6_addr32[3];
  return plain;
}

bool is_listed(const Address& peer) {
  const bool is_v4 = peer.any.sa_family == AF_INET;
  if (is_v4 ? ntohl(peer.v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET
            : IN6_IS_ADDR_LOOPBACK(&peer.v6.sin6_addr)) {
    return true;
  }
  std::array<char, INET6_ADDRSTRLEN> text{};
  const void* bytes = is_v4 ? static_cast<const void*>(&peer.v4.sin_addr) : &peer.v6.sin6_addr;
  inet_ntop(peer.any.sa_family, bytes, text.data(), text.size());
  if (has_item(allowed_peers, text.data()) || is_announced(text.data())) return true;
  static std::atomic_flag has_warned;
  if (!has_warned.test_and_set()) {
    dprintf(STDERR_FILENO,
            "ringfuse: refused a call from %s, which is none of the job's hosts; "
            "RINGFUSE_ALLOWED_PEERS admits others\n",
            text.data());
  }
  return false;
}

// The kernel knows who owns the caller's socket, if that is on this host.
bool is_another_user(const Address& peer, const Address& own) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{{.nlmsg_len = sizeof request,
             .nlmsg_type = SOCK_DIAG_BY_FAMILY,
             .nlmsg_flags = NLM_F_REQUEST},
            {.sdiag_family = std::uint8_t(peer.any.sa_family), .sdiag_protocol = IPPROTO_TCP}};
  inet_diag_sockid& id = request.body.id;
  id = {.idiag_sport = peer.v4.sin_port,
        .idiag_dport = own.v4.sin_port,
        .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}};
  if (peer.any.sa_family == AF_INET) {
    id.idiag_src[0] = peer.v4.sin_addr.s_addr;
    id.idiag_dst[0] = own.v4.sin_addr.s_addr;
  } else {
    std::memcpy(id.idiag_src, &peer.v6.sin6_addr, sizeof id.idiag_src);
    std::memcpy(id.idiag_dst, &own.v6.sin6_addr, sizeof id.idiag_dst);
  }
  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } reply{};
  const int kernel = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
  if (kernel < 0) return false;
  send(kernel, &request, sizeof request, 0);
  recv(kernel, &reply, sizeof reply, MSG_DONTWAIT);
  close(kernel);
  // With no such connection, the kernel answers with a listener that has the caller's port.
  if (reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY || reply.body.idiag_state == TCP_LISTEN) {
    return false;
  }
  // A caller that has hung up shows no owner. Other servers may take one-way messages from it.
  if (reply.body.idiag_inode == 0) {
    return daemon_peers_file != nullptr || std::getenv("TF_CONFIG") != nullptr;
  }
  return reply.body.idiag_uid != geteuid();
}

bool admits(int connection, const Address& caller) {
  const int family = caller.any.sa_family;
  if (allowed_peers == nullptr || (family != AF_INET && family != AF_INET6)) return true;
  if (daemon_peers_file != nullptr && !is_mpi_launcher()) return true;
  Address own{};
  socklen_t length = sizeof own;
  getsockname(connection, &own.any, &length);
  return is_listed(unmapped(caller)) && !is_another_user(unmapped(caller), unmapped(own));
}

bool is_loopback_port(in_port_t port) {
  return loopback_ports != nullptr && any_item(loopback_ports, [&](std::string_view item) {
           int listed = -1;
           std::from_chars(item.begin(), item.end(), listed);
           return listed == ntohs(port);
         });
}

void confine_to_loopback(int socket, Address& address) {
  if (address.any.sa_family == AF_INET && address.v4.sin_addr.s_addr == htonl(INADDR_ANY)) {
    address.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  } else if (address.any.sa_family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&address.v6.sin6_addr)) {
    int v6_only = 0;
    socklen_t length = sizeof v6_only;
    getsockopt(socket, IPPROTO_IPV6, IPV6_V6ONLY, &v6_only, &length);
    inet_pton(AF_INET6, v6_only != 0 ? "::1" : "::ffff:127.0.0.1", &address.v6.sin6_addr);
  }
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's are reserved names
extern "C" {

RINGFUSE_API int bind(int socket, const sockaddr* given, socklen_t length) noexcept {
  const auto next = next_definition<int (*)(int, const sockaddr*, socklen_t)>("bind");
  if (given == nullptr || length > sizeof(Address)) return next(socket, given, length);
  Address address{};
  std::memcpy(&address, given, length);
  if (is_loopback_port(address.v4.sin_port)) confine_to_loopback(socket, address);
  return next(socket, &address.any, length);
}

// A stranger is dropped, and the call goes on as if it had never come.
RINGFUSE_API int accept4(int listener, sockaddr* address, socklen_t* length, int flags) {
  const auto next = next_definition<decltype(&accept4)>("accept4");
  while (true) {
    Address caller{};
    socklen_t caller_length = sizeof caller;
    const int connection = next(listener, &caller.any, &caller_length, flags);
    if (connection < 0) return connection;
    if (!admits(connection, caller)) {
      close(connection);
      continue;
    }
    if (address != nullptr) {
      std::memcpy(address, &caller, std::min(*length, caller_length));
      *length = caller_length;
    }
    return connection;
  }
}

RINGFUSE_API int accept(int listener, sockaddr* address, socklen_t* length) {
  return accept4(listener, address, length, 0);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
