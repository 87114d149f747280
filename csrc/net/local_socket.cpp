#include "net/local_socket.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>

#include "core/text.h"
#include "ringfuse/errors.h"

namespace ringfuse {
namespace {

std::string name_of(const Secret& id) { return cat("ringfuse-", std::hex, id[0], id[1]); }

struct LocalAddress {
  explicit LocalAddress(const std::string& name) {
    address.sun_family = AF_UNIX;
    const std::size_t copied = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
    length = socklen_t(offsetof(sockaddr_un, sun_path) + 1 + copied);
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{};
  socklen_t length;
};

FileDescriptor open_local_socket(int type = SOCK_STREAM) {
  FileDescriptor result(socket(AF_UNIX, type | SOCK_CLOEXEC, 0));
  if (!result) throw Error(with_errno("cannot open a Unix socket"));
  return result;
}

ucred peer_of(int socket) {
  ucred peer{0, uid_t(-1), gid_t(-1)};
  socklen_t length = sizeof peer;
  getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length);
  return peer;
}

}  // namespace

FileDescriptor listen_locally(const Secret& address) { return listen_locally(name_of(address)); }

FileDescriptor listen_locally(const std::string& name) {
  const LocalAddress local(name);
  FileDescriptor listener = open_local_socket();
  if (bind(listener.get(), local.get(), local.length) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    throw Error(with_errno("cannot listen on a Unix socket"));
  }
  return listener;
}

FileDescriptor connect_locally(const Secret& address) { return connect_locally(name_of(address)); }

FileDescriptor connect_locally(const std::string& name) {
  const LocalAddress local(name);
  FileDescriptor caller = open_local_socket();
  if (TEMP_FAILURE_RETRY(connect(caller.get(), local.get(), local.length)) != 0) return {};
  return caller;
}

FileDescriptor bind_locally(const std::string& name) {
  const LocalAddress local(name);
  FileDescriptor holder = open_local_socket(SOCK_DGRAM);
  // In use means held as well, as by the orphan of an earlier process with this one's id.
  if (bind(holder.get(), local.get(), local.length) != 0 && errno != EADDRINUSE) {
    throw Error(with_errno("cannot name a Unix socket"));
  }
  return holder;
}

bool is_bound_locally(const std::string& name) {
  const LocalAddress local(name);
  return connect(open_local_socket(SOCK_DGRAM).get(), local.get(), local.length) == 0;
}

bool peer_is_same_user(int socket) { return peer_of(socket).uid == geteuid(); }

bool peer_is_stopped(int socket) {
  std::ifstream status(cat("/proc/", peer_of(socket).pid, "/status"));
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("State:")) return line.ends_with("(stopped)");
  }
  return false;
}

}  // namespace ringfuse
