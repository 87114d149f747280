#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "collectives/collectives.h"
#include "collectives/host/host_steps.h"
#include "collectives/host/single_copy.h"
#include "collectives/network/bruck.h"
#include "collectives/network/pipeline.h"

namespace ringfuse {
namespace {

std::size_t slices_of_longest(std::span<const Fused> outputs, std::size_t length) {
  std::size_t longest = 0;
  for (const Fused& output : outputs) longest = std::max(longest, output.count());
  return divide_up(longest, length);
}

void through_windows(Context& context, std::span<const Fused> outputs) {
  HostGroup& host = context.host;
  const std::size_t length = kSliceBytes / outputs[0].element();
  for (std::size_t index = 0, end = slices_of_longest(outputs, length); index < end; ++index) {
    const auto slice_of = [&](int rank) { return outputs[rank].all().slice(index, length); };
    outputs[host.index()].gather(slice_of(host.index()), host.window());
    host.barrier();
    for (int peer = 0; peer < host.size(); ++peer) {
      if (peer != host.index()) take_from_window(host, peer, outputs[peer], slice_of(peer));
    }
  }
}

void by_bruck(Context& context, std::span<const Fused> outputs) {
  const Team& team = context.topology.everyone();
  Wire wire(context.transport, team, kFirstLaneTag);
  const auto block = [&](int k) -> const Fused& {
    return outputs[team.ranks[wire.wrap(team.index + k)]];
  };
  std::vector<std::size_t> offsets{0};
  for (int k = 0; k < team.size(); ++k) offsets.push_back(offsets.back() + block(k).bytes());
  std::byte* blocks = context.lanes.reserve(offsets.back());
  block(0).gather(block(0).all(), blocks);
  run_task(bruck_allgather(wire, blocks, offsets), wire, context.host.waiter());
  context.traffic += wire.traffic();
  for (int k = 1; k < team.size(); ++k) block(k).scatter(block(k).all(), blocks + offsets[k]);
}

// Passes one slice of every rank's block round the ring, in p - 1 steps.
ChunkTask ring_allgather(Wire& wire, const Team& team, std::span<const Fused> outputs,
                         std::size_t chunk, std::size_t message_bytes, std::byte* lane) {
  const std::size_t element = outputs[0].element();
  const auto block = [&](int step) -> const Fused& {
    return outputs[team.ranks[wire.wrap(team.index - step)]];
  };
  const auto slice = [&](int step) {
    return block(step).all().slice(chunk, message_bytes / element);
  };
  const std::byte* outgoing = block(0).read(slice(0), lane);
  for (int step = 1; step < team.size(); ++step) {
    std::byte* spare = lane + step % 2 * message_bytes;
    std::byte* incoming = block(step).prepare(slice(step), spare);
    wire.receive(team.index - 1, {incoming, slice(step).count * element});
    wire.send(team.index + 1, {outgoing, slice(step - 1).count * element});
    co_await WaitAll();
    block(step).commit(slice(step), spare);
    outgoing = incoming;
  }
}

void by_ring(Context& context, std::span<const Fused> outputs) {
  const Team& team = context.topology.everyone();
  const std::size_t message_bytes = context.pacing.relayed_message_for(team.size());
  Pipeline{
      .chunks = slices_of_longest(outputs, message_bytes / outputs[0].element()),
      .lane_bytes = 2 * message_bytes,
      .launch =
          [&](std::size_t chunk, Wire& wire, std::byte* lane) {
            return ring_allgather(wire, team, outputs, chunk, message_bytes, lane);
          },
      .finish = [](std::size_t /*chunk*/, std::byte* /*lane*/) {},
  }
      .run(context, team);
}

// Gathers blocks of known sizes into `context.exchange`, one after another.
const char* gather_blocks(Context& context, std::span<const std::byte> mine,
                          std::span<const std::int64_t> sizes) {
  std::byte* all = context.exchange.reserve(std::reduce(sizes.begin(), sizes.end()));
  Fused input(DType::kUInt8);
  input.append(const_cast<std::byte*>(mine.data()), mine.size());
  std::vector outputs(sizes.size(), Fused(DType::kUInt8));
  for (std::size_t rank = 0, offset = 0; rank < sizes.size(); offset += sizes[rank++]) {
    outputs[rank].append(all + offset, sizes[rank]);
  }
  allgather(context, input, outputs);
  return reinterpret_cast<const char*>(all);
}

}  // namespace

Route allgather(Context& context, const Fused& input, std::span<const Fused> outputs) {
  std::size_t bytes = 0;
  for (const Fused& output : outputs) bytes += output.bytes();
  const Route route = choose_allgather(context, bytes);
  if (route.algorithm == Algorithm::kOneShot &&
      try_single_copy(context, bytes / outputs.size(), {&input, 1}, outputs)) {
    return {Algorithm::kSingleCopy};
  }
  input.copy_to(outputs[context.topology.rank()], context.spare(), kSliceBytes);
  if (route.algorithm == Algorithm::kOneShot) through_windows(context, outputs);
  if (route.algorithm == Algorithm::kBruck) by_bruck(context, outputs);
  if (route.algorithm == Algorithm::kRing) by_ring(context, outputs);
  return route;
}

std::vector<std::int64_t> exchange_numbers(Context& context, std::span<const std::int64_t> mine) {
  const std::size_t bytes = mine.size_bytes();
  const int ranks = context.topology.size();
  std::vector<std::int64_t> all(mine.size() * ranks);
  if (context.topology.host_count() > 1 || bytes > kWindowBytes) {
    const std::vector sizes(ranks, std::int64_t(bytes));
    std::memcpy(all.data(), gather_blocks(context, std::as_bytes(mine), sizes), ranks * bytes);
    return all;
  }
  // Describing the blocks would take longer than this does.
  std::memcpy(context.host.window(), mine.data(), bytes);
  context.host.barrier();
  for (int rank = 0; rank < ranks; ++rank) {
    std::memcpy(&all[rank * mine.size()], context.host.shown_by(rank), bytes);
  }
  return all;
}

std::vector<std::string> exchange(Context& context, std::span<const std::byte> mine) {
  const std::vector<std::int64_t> sizes = exchange_numbers(context, std::array{std::ssize(mine)});
  const char* next = gather_blocks(context, mine, sizes);
  std::vector<std::string> blocks;
  for (const std::int64_t size : sizes) {
    blocks.emplace_back(next, next + size);
    next += size;
  }
  return blocks;
}

}  // namespace ringfuse
