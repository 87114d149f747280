#include "control/local_socket.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>

#include "core/text.h"
#include "ringfuse/errors.h"

namespace ringfuse {
namespace {

struct LocalAddress {
  explicit LocalAddress(const Secret& id) {
    const std::string name = cat("ringfuse-", std::hex, id[0], id[1]);
    address.sun_family = AF_UNIX;
    name.copy(address.sun_path + 1, name.size());
    length = socklen_t(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{};
  socklen_t length;
};

FileDescriptor open_socket() {
  FileDescriptor result(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!result) throw Error(with_errno("cannot open a Unix socket"));
  return result;
}

}  // namespace

FileDescriptor listen_locally(const Secret& address) {
  const LocalAddress local(address);
  FileDescriptor listener = open_socket();
  if (bind(listener.get(), local.get(), local.length) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    throw Error(with_errno("cannot listen on a Unix socket"));
  }
  return listener;
}

FileDescriptor connect_locally(const Secret& address) {
  const LocalAddress local(address);
  FileDescriptor caller = open_socket();
  if (TEMP_FAILURE_RETRY(connect(caller.get(), local.get(), local.length)) != 0) return {};
  return caller;
}

}  // namespace ringfuse
