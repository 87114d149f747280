#include "transport/tcp_transport.h"

#include <linux/sockios.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <limits>
#include <mutex>
#include <thread>
#include <vector>

#include "core/text.h"
#include "net/tcp_socket.h"
#include "ringfuse/errors.h"
#include "transport/socket_alarm.h"
#include "transport/tcp_stream.h"

namespace ringfuse {
namespace {

using tcp::Transfer;

// Read along with whatever is awaited, so that a small message costs one system call.
constexpr std::size_t kReadAhead = std::size_t{12} << 10;
constexpr int kMostDeferrals = 64;
constexpr std::chrono::seconds kLingerLimit{30};

bool is_transient_failure(ssize_t result) {
  return result < 0 && (errno == EAGAIN || errno == EINTR);
}

iovec part_of(std::span<const std::byte> bytes) {
  return {const_cast<std::byte*>(bytes.data()), bytes.size()};
}

// The connection to one peer. It is read only while something is asked of it, so a sender that runs
// ahead is held back by TCP and fills no memory here.
struct Link {
  [[nodiscard]] bool wants_to_write() const { return writable && !outbox.empty(); }
  [[nodiscard]] bool wants_to_read() const { return readable && inbox.awaits_any(); }

  void write() {
    while (wants_to_write()) {
      const auto [header, message] = outbox.next();
      std::array parts{part_of(header), part_of(message)};
      const msghdr call{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
      const ssize_t sent = sendmsg(socket.get(), &call, MSG_DONTWAIT | MSG_NOSIGNAL);
      if (is_transient_failure(sent)) return;
      writable = sent >= 0;  // What the peer sent before it went can still be read.
      if (writable) outbox.advance(std::size_t(sent));
      alarm->ring();
    }
  }

  // Returns whether more may be waiting.
  bool read_once() {
    std::array<std::byte, kReadAhead> ahead;
    const std::span space = inbox.space();
    std::array parts{part_of(space), part_of(ahead)};
    msghdr call{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
    const ssize_t result = recvmsg(socket.get(), &call, MSG_DONTWAIT);
    if (is_transient_failure(result)) return false;
    const auto received = std::size_t(std::max<ssize_t>(result, 0));
    const std::size_t in_place = std::min(received, space.size());
    inbox.advance(in_place);
    inbox.feed(std::span(ahead).first(received - in_place));
    if (received == 0 || inbox.corrupt()) readable = writable = false;
    alarm->ring();
    return readable && received == space.size() + ahead.size();
  }

  void move_bytes() {
    write();
    while (wants_to_read() && !defers() && read_once()) {
    }
  }

  // A peer is often one step ahead. The receive for its message then comes as soon as the caller
  // has seen the last one, and spares a copy. But other messages may wait behind it.
  bool defers() {
    if (inbox.unexpected_bytes() <= kReadAhead) {
      deferrals = 0;
      return false;
    }
    if (deferrals == kMostDeferrals) return false;
    ++deferrals;
    alarm->ring();  // The caller must come back.
    return true;
  }

  // Closing with unread input resets the connection, which loses what the peer has not yet
  // acknowledged. Returns whether it is now safe.
  bool wind_down() const {
    ssize_t result = 0;
    std::array<std::byte, kReadAhead> unwanted;
    do {
      result = recv(socket.get(), unwanted.data(), unwanted.size(), MSG_DONTWAIT);
    } while (result > 0);
    int unacknowledged = 0;
    return !is_transient_failure(result) || ioctl(socket.get(), SIOCOUTQ, &unacknowledged) != 0 ||
           unacknowledged == 0;
  }

  FileDescriptor socket;
  SocketAlarm* alarm = nullptr;
  tcp::Outbox outbox;
  tcp::Inbox inbox;
  int deferrals = 0;
  bool readable = false;
  bool writable = false;
  bool listed_as_busy = false;
};

class TcpTransport final : public Transport {
 public:
  TcpTransport(int rank, std::map<int, FileDescriptor>&& sockets, Duration patience)
      : rank_(rank), patience_(patience), links_(sockets.size() + 1), alarm_(sockets) {
    for (auto& [peer, socket] : sockets) {
      Link& link = links_.at(peer);
      link.socket = std::move(socket);
      link.alarm = &alarm_;
      link.readable = link.writable = true;
      uses_bbr_ = uses_bbr_ || uses_bbr(link.socket);
    }
  }

  ~TcpTransport() override {
    const TimePoint deadline = Clock::now() + kLingerLimit;
    const auto is_safe = [](const Link& link) { return !link.writable || link.wind_down(); };
    // All links in each pass: a peer that winds down too may be waiting for any of them.
    while (!failed_ && std::count_if(links_.begin(), links_.end(), is_safe) < std::ssize(links_) &&
           Clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return int(links_.size()); }
  [[nodiscard]] std::string_view name() const override { return "tcp"; }
  // Under BBR a long write waits for a timer between packets, which halves a fast link's rate.
  [[nodiscard]] bool favors_long_messages() const override { return !uses_bbr_; }

  Request send(int peer, int tag, std::span<const std::byte> message) override {
    auto request = make_request(true, peer, tag, message);
    const std::lock_guard lock(mutex_);
    Link& link = links_.at(peer);
    if (peer == rank_) {
      link.inbox.deliver(tag, {message.begin(), message.end()});
      request->done = true;
      alarm_.ring();
    } else {
      link.outbox.post(*request);
      link.write();
      note_if_busy(link);
    }
    return reinterpret_cast<Request>(request.release());
  }

  Request receive(int peer, int tag, std::span<std::byte> message) override {
    auto request = make_request(false, peer, tag, message);
    const std::lock_guard lock(mutex_);
    Link& link = links_.at(peer);
    link.inbox.post(*request);
    note_if_busy(link);
    return reinterpret_cast<Request>(request.release());
  }

  bool test(Request wrapped) override {
    OpenRequest* request = unwrap(wrapped);
    const std::lock_guard lock(mutex_);
    if (!request->done) move_bytes();
    if (!request->done) {
      throw_if_hopeless(*request);
      return false;
    }
    delete request;
    return true;
  }

  void cancel(Request wrapped) noexcept override {
    const std::unique_ptr<OpenRequest> request(unwrap(wrapped));
    const std::lock_guard lock(mutex_);
    Link& link = links_[request->peer];
    if (request->is_send) {
      link.outbox.cancel(*request);
    } else {
      link.inbox.cancel(*request);
    }
  }

  bool probe(int peer, int tag) override {
    const std::lock_guard lock(mutex_);
    move_bytes();
    Link& link = links_.at(peer);
    while (link.readable && !link.inbox.holds(tag) && link.read_once()) {
    }
    return link.inbox.holds(tag);
  }

  [[nodiscard]] Alarm* alarm() override { return &alarm_; }
  void note_failure() noexcept override { failed_ = true; }

 private:
  struct OpenRequest : Transfer {
    bool is_send;
  };

  static OpenRequest* unwrap(Request request) {
    return reinterpret_cast<OpenRequest*>(request);  // NOLINT(performance-no-int-to-ptr)
  }

  static std::unique_ptr<OpenRequest> make_request(bool is_send, int peer, int tag,
                                                   std::span<const std::byte> message) {
    if (tag < 0 || message.size() > std::size_t(std::numeric_limits<std::int32_t>::max())) {
      throw Error(cat("no message can have tag ", tag, " and ", message.size(), " bytes"));
    }
    const std::span bytes(const_cast<std::byte*>(message.data()), message.size());
    return std::make_unique<OpenRequest>(OpenRequest{{peer, tag, bytes}, is_send});
  }

  void note_if_busy(Link& link) {
    if (link.listed_as_busy || !(link.wants_to_read() || link.wants_to_write())) return;
    link.listed_as_busy = true;
    busy_.push_back(&link);
  }

  // On every link with work: the request being tested may depend, through other ranks, on any.
  void move_bytes() {
    watched_.clear();
    for (const Link* link : busy_) {
      const int events =
          (link->wants_to_read() ? POLLIN : 0) | (link->wants_to_write() ? POLLOUT : 0);
      watched_.push_back({link->socket.get(), short(events), 0});
    }
    // With few links, trying each is no dearer than asking which are ready.
    const bool asked = busy_.size() > 2 && poll(watched_.data(), watched_.size(), 0) >= 0;
    for (std::size_t i = 0; i < busy_.size(); ++i) {
      Link& link = *busy_[i];
      if (!asked || watched_[i].revents != 0) link.move_bytes();
      link.listed_as_busy = link.wants_to_read() || link.wants_to_write();
    }
    std::erase_if(busy_, [](const Link* link) { return !link->listed_as_busy; });
  }

  void throw_if_hopeless(OpenRequest& request) const {
    if (!request.error.empty()) throw Error(request.error);
    const Link& link = links_[request.peer];
    if (link.inbox.corrupt()) {
      throw Error(
          cat("the TCP connection from rank ", request.peer, " carried a malformed message"));
    }
    if (request.peer == rank_ || (request.is_send ? link.writable : link.readable)) return;
    const TimePoint now = Clock::now();
    request.gives_up = std::min(request.gives_up, now + patience_);
    if (now >= request.gives_up) {
      throw Error(cat("rank ", request.peer, " has gone: its TCP connection closed"));
    }
  }

  int rank_;
  Duration patience_;
  std::mutex mutex_;
  std::vector<Link> links_;
  SocketAlarm alarm_;
  std::vector<Link*> busy_;
  std::vector<pollfd> watched_;
  bool uses_bbr_ = false;
  std::atomic<bool> failed_{false};
};

}  // namespace

std::unique_ptr<Transport> make_tcp_transport(int rank, std::map<int, FileDescriptor> sockets,
                                              Duration patience) {
  return std::make_unique<TcpTransport>(rank, std::move(sockets), patience);
}

}  // namespace ringfuse
