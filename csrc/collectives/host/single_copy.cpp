#include "collectives/host/single_copy.h"

#include <algorithm>

namespace ringfuse {
namespace {

using Access = PeerMemory::Access;

// Below this, the system call costs more than the second copy.
constexpr std::size_t kSmallestBlockBytes = std::size_t{16} << 10;

// A window holds one for each rank.
struct Offer {
  PeerMemory::Identity sender;
  const std::byte* block;
};

bool is_one_run(const Fused& block) {
  return block.count() == 0 || block.in_place(block.all()) != nullptr;
}

}  // namespace

bool try_single_copy(Context& context, std::size_t block_bytes, std::span<const Fused> outgoing,
                     std::span<const Fused> incoming) {
  HostGroup& host = context.host;
  Access& access = context.peer_memory.access;
  if (block_bytes < kSmallestBlockBytes || access == Access::kDenied) return false;
  const int me = host.index();
  const auto block_for = [&](int peer) -> const Fused& {
    return outgoing[outgoing.size() == 1 ? 0 : peer];
  };
  auto* offers = reinterpret_cast<Offer*>(host.window());
  for (int peer = 0; peer < host.size(); ++peer) {
    offers[peer] = {context.peer_memory.identity(),
                    block_for(peer).in_place(block_for(peer).all())};
  }
  const bool dense =
      std::ranges::all_of(outgoing, is_one_run) && std::ranges::all_of(incoming, is_one_run);
  if (host.barrier(dense) < host.size()) return false;

  bool succeeded = true;
  for (int distance = 1; distance < host.size() && succeeded; ++distance) {
    const int peer = (me + distance) % host.size();
    const Offer& offer = reinterpret_cast<const Offer*>(host.shown_by(peer))[me];
    const Fused& block = incoming[peer];
    succeeded = (access == Access::kAllowed || is_reachable(offer.sender)) &&
                read_from(offer.sender, offer.block, {block.in_place(block.all()), block.bytes()});
  }
  block_for(me).copy_to(incoming[me], context.spare(), kWindowBytes);
  access = host.barrier_after_visits(succeeded) == host.size() ? Access::kAllowed : Access::kDenied;
  return access == Access::kAllowed;
}

}  // namespace ringfuse
