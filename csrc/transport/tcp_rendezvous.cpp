#include "transport/tcp_rendezvous.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <stdexcept>

#include "core/bytes.h"
#include "core/release.h"
#include "core/text.h"
#include "net/tcp_handshake.h"
#include "net/tcp_socket.h"
#include "ringfuse/errors.h"
#include "transport/tcp_transport.h"

namespace ringfuse {
namespace {

struct Introduction {
  std::uint64_t network_stack;
  Secret salt;
};

template <class Record>
std::vector<Record> allgather(const Rendezvous& rendezvous, const Record& mine) {
  const std::string joined =
      rendezvous.allgather(std::string(reinterpret_cast<const char*>(&mine), sizeof mine));
  std::vector<Record> all(rendezvous.size);
  if (joined.size() != all.size() * sizeof mine) {
    throw Error(cat("the rendezvous gave ", joined.size(), " bytes where ",
                    all.size() * sizeof mine, " were expected; do all ranks run one version?"));
  }
  std::memcpy(all.data(), joined.data(), joined.size());
  return all;
}

}  // namespace

std::unique_ptr<Transport> open_tcp_transport(const Rendezvous& rendezvous,
                                              const Settings& settings) {
  const int rank = rendezvous.rank;
  if (rank < 0 || rank >= rendezvous.size) {
    throw std::invalid_argument(cat("a job of ", rendezvous.size, " ranks has no rank ", rank));
  }
  if (rendezvous.size == 1) return make_tcp_transport(0, {});

  std::vector<int> ranks(rendezvous.size);
  std::iota(ranks.begin(), ranks.end(), 0);
  require_one_release(allgather(rendezvous, Release()), ranks);
  const auto everyone = allgather(rendezvous, Introduction{network_stack_id(), make_secret()});
  const auto on_my_stack = [&](int peer) {
    return everyone[peer].network_stack == everyone[rank].network_stack;
  };
  // Each rank calls the lower ones, and then takes the calls of the higher.
  std::vector<int> callers(ranks.begin() + rank + 1, ranks.end());
  TcpEndpoint endpoint{};
  const FileDescriptor listener = listen_on_tcp(
      std::all_of(callers.begin(), callers.end(), on_my_stack), endpoint, settings.interfaces);
  const auto endpoints = allgather(rendezvous, endpoint);

  const TimePoint deadline = Clock::now() + settings.handshake_limit();
  std::map<int, FileDescriptor> sockets;
  for (int peer = 0; peer < rank; ++peer) {
    sockets[peer] = call_over_tcp(endpoints[peer], on_my_stack(peer),
                                  derive(settings.secret, everyone[peer].salt), rank, deadline);
    if (sockets[peer]) continue;
    throw Error(cat("rank ", rank, " could not connect to rank ", peer, " at ",
                    on_my_stack(peer) ? "this host" : describe(endpoints[peer]),
                    ", or was refused; check the firewall, and that RINGFUSE_SECRET is the same "
                    "on all ranks"));
  }
  sockets.merge(
      admit_over_tcp(listener, derive(settings.secret, everyone[rank].salt), callers, deadline));
  std::erase_if(callers, [&](int peer) { return sockets.contains(peer); });
  if (!callers.empty()) {
    throw Error(cat(format_ranks(callers), " did not connect to rank ", rank, " within ",
                    whole_seconds(settings.handshake_limit()), " seconds"));
  }
  return make_tcp_transport(rank, std::move(sockets));
}

}  // namespace ringfuse
