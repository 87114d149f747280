#include "net/tcp_handshake.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <list>
#include <vector>

#include "core/bytes.h"
#include "core/text.h"
#include "ringfuse/errors.h"

namespace ringfuse {
namespace {

// Beyond the expected callers. Past it, whoever has been silent longest makes room.
constexpr std::size_t kMostStrangers = 64;

struct Claim {
  Secret challenge;  // For the callee.
  std::int64_t rank;
  Secret proof;
};

enum class Role : std::uint64_t { kCaller, kCallee };

Secret proof_by(Role role, const Secret& secret, const Secret& challenge, const Claim& claim) {
  const std::array<std::uint64_t, 6> words{std::uint64_t(role), std::uint64_t(claim.rank),
                                           challenge[0],        challenge[1],
                                           claim.challenge[0],  claim.challenge[1]};
  return sign(secret, bytes_of(words));
}

struct Caller {
  // Returns whether there is no more to wait for.
  bool listen() {
    const std::span rest = writable_bytes_of(claim).subspan(received);
    const auto count = recv(socket.get(), rest.data(), rest.size(), MSG_DONTWAIT);
    if (count < 0) return errno != EAGAIN && errno != EINTR;
    received += std::size_t(count);
    return count == 0 || received == sizeof claim;
  }

  [[nodiscard]] bool knows(const Secret& secret) const {
    return received == sizeof claim &&
           matches(claim.proof, proof_by(Role::kCaller, secret, challenge, claim));
  }

  FileDescriptor socket;
  Secret challenge = make_secret();
  Claim claim{};
  std::size_t received = 0;
};

void accept_caller(const FileDescriptor& listener, std::list<Caller>& callers) {
  Caller caller{FileDescriptor(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC))};
  if (!caller.socket && (errno == EMFILE || errno == ENFILE)) {
    throw Error(with_errno("cannot accept a TCP connection"));
  }
  if (caller.socket && send_all(caller.socket, bytes_of(caller.challenge))) {
    callers.push_back(std::move(caller));
  }
}

}  // namespace

bool prove_to_callee(const FileDescriptor& socket, const Secret& callee_secret, int own_rank,
                     TimePoint deadline) {
  Secret challenge{};
  if (!receive_all(socket, writable_bytes_of(challenge), deadline)) return false;
  Claim claim{make_secret(), own_rank, {}};
  claim.proof = proof_by(Role::kCaller, callee_secret, challenge, claim);
  Secret answer{};
  return send_all(socket, bytes_of(claim)) &&
         receive_all(socket, writable_bytes_of(answer), deadline) &&
         matches(answer, proof_by(Role::kCallee, callee_secret, challenge, claim));
}

std::map<int, FileDescriptor> admit_over_tcp(const FileDescriptor& listener,
                                             const Secret& own_secret, std::span<const int> ranks,
                                             TimePoint deadline) {
  std::map<int, FileDescriptor> admitted;
  const auto consider = [&](Caller& caller) {
    if (caller.knows(own_secret) &&
        std::find(ranks.begin(), ranks.end(), caller.claim.rank) != ranks.end() &&
        send_all(caller.socket,
                 bytes_of(proof_by(Role::kCallee, own_secret, caller.challenge, caller.claim)))) {
      admitted[int(caller.claim.rank)] = std::move(caller.socket);
    }
  };

  std::list<Caller> callers;
  while (admitted.size() < ranks.size() && Clock::now() < deadline) {
    std::vector<pollfd> watched;
    for (const Caller& caller : callers) watched.push_back({caller.socket.get(), POLLIN, 0});
    watched.push_back({listener.get(), POLLIN, 0});
    if (!wait_for_sockets(watched, deadline)) break;
    auto watch = watched.begin();
    for (auto caller = callers.begin(); caller != callers.end(); ++watch) {
      const bool finished = watch->revents != 0 && caller->listen();
      if (finished) consider(*caller);
      caller = finished ? callers.erase(caller) : std::next(caller);
    }
    if (watched.back().revents != 0) accept_caller(listener, callers);
    if (callers.size() > ranks.size() + kMostStrangers) callers.pop_front();
  }
  return admitted;
}

}  // namespace ringfuse
