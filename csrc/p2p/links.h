#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>

#include "bootstrap/group_context.h"
#include "p2p/network_link.h"
#include "shm/host_group.h"

namespace ringfuse::p2p {

// Carries frames between this rank and each other, in order: through the inboxes on its host, and
// otherwise over the transport. Nothing here blocks.
class Links {
 public:
  Links(const GroupContext& group, const HostGroup& host, Listener& listener);
  Links(const Links&) = delete;
  Links& operator=(const Links&) = delete;
  ~Links() { close(); }

  [[nodiscard]] Inbox& inbox() const { return host_.mine().inbox; }
  // Null if that rank is on another host.
  [[nodiscard]] const Inbox* inbox_of(int peer) { return link_to(peer).inbox; }

  // The transport is read only for the peers that this or `queue` has named.
  void listen_to(int peer) { link_to(peer); }
  void queue(int peer, Outgoing frame);
  // Returns whether anything has gone or come.
  bool advance();

  // Copies a dense tensor of a rank of this host. False if the kernel refuses, or that rank has let
  // go of it meanwhile.
  bool try_read(int peer, const std::byte* from, std::span<std::byte> to);

  [[nodiscard]] bool is_sending() const;
  // Whether progress may come with no ring of a bell.
  [[nodiscard]] bool needs_polling() const { return uses_network() || waits_for_room(); }
  [[nodiscard]] bool uses_network() const { return network_links_ > 0; }
  [[nodiscard]] bool waits_for_room() const { return queued_ > 0; }
  // Whether it has woken a sleeping peer since the last call.
  bool woke_peer() { return std::exchange(woke_peer_, false); }

  [[nodiscard]] bool has_errors() const { return has_errors_; }
  // Those that have been named.
  [[nodiscard]] std::vector<int> peers() const;
  // Why nothing more can come from that rank, or "".
  std::string why_gone(int peer, const Health& health);
  // Forgets what waits to go there, and reads nothing more from it.
  void drop(int peer);
  void close();

 private:
  struct Link {
    Inbox* inbox = nullptr;
    std::unique_ptr<NetworkLink> network;
    std::deque<Outgoing> outbox;
    PeerMemory::Access access = PeerMemory::Access::kUntried;
    std::string error;
    bool is_dropped = false;
    TimePoint silent_since = kNever;  // Only once it is known to have left.
  };

  Link& link_to(int peer);
  bool flush(Link& link);
  bool push(Inbox& inbox, const Outgoing& frame, Range elements);
  void drop(Link& link);

  const GroupContext& group_;
  const HostGroup& host_;
  Listener& listener_;
  PeerMemory peer_memory_;
  std::map<int, Link> links_;
  std::size_t network_links_ = 0;
  std::size_t queued_ = 0;
  bool woke_peer_ = false;
  bool has_errors_ = false;
};

}  // namespace ringfuse::p2p
