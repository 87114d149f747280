#include "shm/peer_memory.h"

#include <sys/uio.h>
#include <unistd.h>

#include <random>

#include "core/bytes.h"

namespace ringfuse {

PeerMemory::PeerMemory() : identity_{getpid(), bytes_of(identity_.token).data(), 0} {
  std::random_device random;
  identity_.token = std::uniform_int_distribution<std::uint64_t>()(random);
}

bool read_from(const PeerMemory::Identity& peer, const std::byte* from, std::span<std::byte> to) {
  while (!to.empty()) {  // One call moves under 2 GiB.
    const iovec local{to.data(), to.size()};
    const iovec remote{const_cast<std::byte*>(from), to.size()};
    const ssize_t moved = process_vm_readv(peer.process, &local, 1, &remote, 1, 0);
    if (moved <= 0) return false;
    from += moved;
    to = to.subspan(moved);
  }
  return true;
}

bool is_reachable(const PeerMemory::Identity& peer) {
  std::uint64_t token = 0;
  return read_from(peer, peer.token_address, writable_bytes_of(token)) && token == peer.token;
}

}  // namespace ringfuse
