#include "net/socket.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "core/bytes.h"
#include "core/text.h"
#include "ringfuse/errors.h"

namespace ringfuse {
namespace {

// A rank greets as soon as it connects, so this bounds what a silent stranger can cost.
constexpr std::chrono::seconds kGreetingLimit{2};

struct Greeting {
  Secret secret;
  std::int64_t rank;
};

// One byte with room for one descriptor.
struct DescriptorMessage {
  DescriptorMessage() {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  char byte = 0;
  iovec part{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

bool wait_for_socket(const FileDescriptor& socket, short events, TimePoint deadline) {
  pollfd request{socket.get(), events, 0};
  return wait_for_sockets({&request, 1}, deadline);
}

bool wait_for_sockets(std::span<pollfd> sockets, TimePoint deadline) {
  const auto milliseconds_left = [&] {
    if (deadline == kNever) return -1;
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    return int(std::max<std::int64_t>(0, left.count()));
  };
  return TEMP_FAILURE_RETRY(poll(sockets.data(), sockets.size(), milliseconds_left())) > 0;
}

bool send_all(const FileDescriptor& socket, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const auto sent =
        TEMP_FAILURE_RETRY(send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL));
    if (sent <= 0) return false;
    bytes = bytes.subspan(std::size_t(sent));
  }
  return true;
}

bool receive_all(const FileDescriptor& socket, std::span<std::byte> bytes, TimePoint deadline) {
  while (!bytes.empty()) {
    if (!wait_for_socket(socket, POLLIN, deadline)) return false;
    const auto received = TEMP_FAILURE_RETRY(recv(socket.get(), bytes.data(), bytes.size(), 0));
    if (received <= 0) return false;
    bytes = bytes.subspan(std::size_t(received));
  }
  return true;
}

bool send_descriptor(const FileDescriptor& socket, const FileDescriptor& descriptor) {
  DescriptorMessage message;
  if (descriptor) {
    const int fd = descriptor.get();
    cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof fd);
    std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
  } else {
    message.header.msg_controllen = 0;
  }
  return TEMP_FAILURE_RETRY(sendmsg(socket.get(), &message.header, MSG_NOSIGNAL)) == 1;
}

FileDescriptor receive_descriptor(const FileDescriptor& socket, TimePoint deadline) {
  DescriptorMessage message;
  if (!wait_for_socket(socket, POLLIN, deadline) ||
      TEMP_FAILURE_RETRY(recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC)) != 1) {
    return {};
  }
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) return {};
  int fd = -1;
  std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
  return FileDescriptor(fd);
}

bool greet(const FileDescriptor& socket, const Secret& callee_secret, int own_rank) {
  return send_all(socket, bytes_of(Greeting{callee_secret, own_rank}));
}

std::map<int, FileDescriptor> admit(const FileDescriptor& listener, const Secret& own_secret,
                                    std::span<const int> ranks, TimePoint deadline) {
  std::map<int, FileDescriptor> admitted;
  while (admitted.size() < ranks.size() && Clock::now() < deadline &&
         wait_for_socket(listener, POLLIN, deadline)) {
    FileDescriptor caller(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!caller && (errno == EMFILE || errno == ENFILE)) {
      throw Error(with_errno("cannot accept a connection"));
    }
    Greeting greeting{};
    if (caller && receive_all(caller, writable_bytes_of(greeting), Clock::now() + kGreetingLimit) &&
        matches(greeting.secret, own_secret) &&
        std::find(ranks.begin(), ranks.end(), greeting.rank) != ranks.end()) {
      admitted[int(greeting.rank)] = std::move(caller);
    }
  }
  return admitted;
}

}  // namespace ringfuse
