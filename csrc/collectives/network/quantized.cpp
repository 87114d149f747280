// Every shard goes straight to its owner, so a value is rounded once on its way there and, in an
// allreduce, at most once on its way back, for any number of hosts. A ring would round at each hop.
#include "collectives/network/quantized.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "collectives/host/host_steps.h"
#include "collectives/network/pipeline.h"

namespace ringfuse {
namespace {

// The floats of one message, which should still be in the cache when they are coded.
constexpr std::size_t kMostValues = std::size_t{128} << 10;
// Few enough that nearly every tile lies within one tensor, and so is used in place.
constexpr std::size_t kTileValues = 2048;

std::size_t longest_of(std::span<const Shard> shards) {
  return std::ranges::max_element(shards, {}, &Shard::count)->count();
}

std::size_t values_in(std::size_t message_bytes, std::size_t block_bytes) {
  return std::min(kMostValues, message_bytes / block_bytes * Codec::kBlock);
}

// Codes this rank's part of the host's sum of `whole`. The message is empty if it has no part.
std::span<std::byte> encode_for_host(Context& context, Codec codec, const Reduction& reduction,
                                     const Shard& shard, int distance, Range whole,
                                     std::byte* floats, std::byte* coded) {
  const int coders = context.topology.smallest_host();
  if (context.host.size() > 1) {
    host_reduce_scatter(context, reduction.partial(), shard.input(), whole, coders, floats);
    if (context.host.index() >= coders) return {};
    return {coded,
            shard.encode(codec, distance, whole.part(context.host.index(), coders), floats, coded)};
  }
  std::byte* end = coded;
  for (const Range tile : whole.slices(kTileValues)) {
    end = shard.encode(codec, distance, tile, shard.input().read(tile, floats), end);
  }
  return {coded, end};
}

class Allreduce {
 public:
  Allreduce(Context& context, Codec codec, const Reduction& reduction,
            std::span<const Shard> shards)
      : context_(context),
        codec_(codec),
        reduction_(reduction),
        shards_(shards),
        hosts_(int(shards.size())),
        host_(context.topology.host_of(context.topology.rank())),
        coders_(context.topology.smallest_host()),
        is_coder_(context.host.index() < coders_),
        length_(std::min(longest_of(shards) / coders_,
                         values_in(context.pacing.message_for(hosts_), codec.block_bytes()))),
        floats_(context.shards.reserve(length_ * sizeof(float))) {}

  void run() const {
    Pipeline{
        .chunks = divide_up(longest_of(shards_), length_ * coders_),
        .lane_bytes = length_ * sizeof(float) + 2 * codec_.bytes_for(length_) * hosts_,
        .launch = std::bind_front(&Allreduce::launch, this),
        .finish = std::bind_front(&Allreduce::finish, this),
    }
        .run(context_, context_.topology.counterparts());
  }

 private:
  // A host's part of a chunk, and the part of that which this rank codes.
  [[nodiscard]] Range whole(std::size_t chunk, int owner) const {
    return shards_[owner].input().all().slice(chunk, length_ * coders_);
  }
  [[nodiscard]] Range mine(std::size_t chunk, int owner) const {
    return whole(chunk, owner).part(context_.host.index(), coders_);
  }

  // A lane has this host's own floats, a slot for each host's shard, and one for each sender.
  [[nodiscard]] std::span<std::byte> slot(std::byte* lane, int index, Range range) const {
    return {lane + length_ * sizeof(float) + index * codec_.bytes_for(length_),
            codec_.bytes_for(range.count)};
  }

  ChunkTask launch(std::size_t chunk, Wire& wire, std::byte* lane) const {
    for (int distance = 1; distance < hosts_; ++distance) {
      const int owner = (host_ + distance) % hosts_;
      const std::span message = encode_for_host(context_, codec_, reduction_, shards_[owner],
                                                distance, whole(chunk, owner), floats_,
                                                slot(lane, owner, mine(chunk, owner)).data());
      if (!is_coder_) continue;
      wire.receive(host_ - distance,
                   slot(lane, hosts_ + wire.wrap(host_ - distance), mine(chunk, host_)));
      wire.send(owner, message);
    }
    if (context_.host.size() > 1) {
      host_reduce_scatter(context_, reduction_.partial(), shards_[host_].input(),
                          whole(chunk, host_), coders_, lane);
    }
    return is_coder_ ? add_and_share(chunk, wire, lane) : ChunkTask();
  }

  // It starts once what `launch` has posted is complete.
  ChunkTask add_and_share(std::size_t chunk, Wire& wire, std::byte* lane) const {
    const std::span sum = add(mine(chunk, host_), lane);
    for (int distance = 1; distance < hosts_; ++distance) {
      const int owner = wire.wrap(host_ - distance);
      wire.receive(owner, slot(lane, owner, mine(chunk, owner)));
      wire.send(host_ + distance, sum);
    }
    co_await WaitAll();
  }

  // Returns the coded sum.
  std::span<std::byte> add(Range range, std::byte* lane) const {
    std::array<float, kTileValues> values;  // NOLINT(*-member-init): written before it is read
    auto* sum = reinterpret_cast<std::byte*>(values.data());
    const std::byte* source = sum;
    std::vector<const std::byte*> received;
    for (int sender = 0; sender < hosts_; ++sender) {
      if (sender != host_) received.push_back(slot(lane, hosts_ + sender, range).data());
    }
    std::byte* const coded = slot(lane, host_, range).data();
    std::byte* end = coded;
    for (const Range tile : range.slices(kTileValues)) {
      if (context_.host.size() == 1) {
        shards_[host_].input().gather(tile, sum);
      } else {
        std::memcpy(sum, lane + (tile.begin - range.begin) * sizeof(float),
                    tile.count * sizeof(float));
      }
      for (const std::byte*& next : received) next = codec_.decode_and_add(next, sum, tile.count);
      reduce(reduction_, {&source, 1}, sum, tile.count);
      end = shards_[host_].encode(codec_, 0, tile, sum, end);
    }
    return {coded, end};
  }

  // The owner too takes what it has sent, so that all ranks have the same bits.
  void finish(std::size_t chunk, std::byte* lane) const {
    for (int owner = 0; owner < hosts_; ++owner) {
      const Fused& output = shards_[owner].output();
      const Range range = mine(chunk, owner);
      const std::byte* coded = slot(lane, owner, range).data();
      if (context_.host.size() == 1) {
        for (const Range tile : range.slices(kTileValues)) {
          coded = codec_.decode(coded, output.prepare(tile, floats_), tile.count);
          output.commit(tile, floats_);
        }
      } else {
        if (is_coder_) codec_.decode(coded, floats_, range.count);
        host_allgather(context_, floats_, whole(chunk, owner), coders_, output);
      }
    }
  }

  Context& context_;
  Codec codec_;
  Reduction reduction_;
  std::span<const Shard> shards_;
  int hosts_;
  int host_;
  int coders_;  // The ranks of each host that code and send.
  bool is_coder_;
  std::size_t length_;
  std::byte* floats_;
};

// Two hosts send each other all their values, which is as many bytes as a reducescatter and an
// allgather, in half the steps. The sum itself is never rounded.
class PairAllreduce {
 public:
  PairAllreduce(Context& context, Codec codec, const Reduction& reduction, const Shard& shard)
      : context_(context),
        codec_(codec),
        reduction_(reduction),
        shard_(shard),
        host_(context.topology.host_of(context.topology.rank())),
        coders_(context.topology.smallest_host()),
        is_coder_(context.host.index() < coders_),
        length_(std::min(shard.count() / coders_,
                         values_in(context.pacing.message_bytes, codec.block_bytes()))),
        floats_(context.shards.reserve(length_ * sizeof(float))) {}

  void run() const {
    Pipeline{
        .chunks = divide_up(shard_.count(), length_ * coders_),
        .lane_bytes = 2 * codec_.bytes_for(length_),
        .launch = std::bind_front(&PairAllreduce::launch, this),
        .finish = std::bind_front(&PairAllreduce::finish, this),
        .is_one_step = true,
    }
        .run(context_, context_.topology.counterparts());
  }

 private:
  [[nodiscard]] Range whole(std::size_t chunk) const {
    return shard_.input().all().slice(chunk, length_ * coders_);
  }
  [[nodiscard]] Range mine(std::size_t chunk) const {
    return whole(chunk).part(context_.host.index(), coders_);
  }
  [[nodiscard]] std::byte* slot(std::byte* lane, int host) const {
    return lane + host * codec_.bytes_for(length_);
  }

  ChunkTask launch(std::size_t chunk, Wire& wire, std::byte* lane) const {
    const int distance = 1 + host_;  // Nobody rounds the sum, so the two hosts are a pair.
    const std::span message = encode_for_host(context_, codec_, reduction_, shard_, distance,
                                              whole(chunk), floats_, slot(lane, host_));
    if (is_coder_) {
      wire.receive(1 - host_, {slot(lane, 1 - host_), codec_.bytes_for(mine(chunk).count)});
      wire.send(1 - host_, message);
    }
    return wait_for_all();
  }

  // A task starts once what has been posted is complete.
  static ChunkTask wait_for_all() { co_return; }

  // Each host too takes what it has sent, so that all ranks have the same bits.
  void finish(std::size_t chunk, std::byte* lane) const {
    const Fused& output = shard_.output();
    const Range range = mine(chunk);
    Codec::Pair coded{slot(lane, 0), slot(lane, 1)};
    if (context_.host.size() == 1) {
      for (const Range tile : range.slices(kTileValues)) {
        coded = codec_.decode_sum(coded, reduction_, output.prepare(tile, floats_), tile.count);
        output.commit(tile, floats_);
      }
    } else {
      if (is_coder_) codec_.decode_sum(coded, reduction_, floats_, range.count);
      host_allgather(context_, floats_, whole(chunk), coders_, output);
    }
  }

  Context& context_;
  Codec codec_;
  Reduction reduction_;
  const Shard& shard_;
  int host_;
  int coders_;
  bool is_coder_;
  std::size_t length_;
  std::byte* floats_;
};

class Reducescatter {
 public:
  Reducescatter(Context& context, Codec codec, const Reduction& reduction,
                std::span<const Shard> shards)
      : context_(context),
        codec_(codec),
        reduction_(reduction),
        shards_(shards),
        team_(context.topology.everyone()),
        rank_(context.topology.rank()),
        block_bytes_(context.topology.largest_host() > 1 ? Codec::kBlock * sizeof(float)
                                                         : codec.block_bytes()),
        length_(std::min(longest_of(shards),
                         values_in(context.pacing.message_for(team_.size()), block_bytes_))),
        floats_(context.shards.reserve(length_ * sizeof(float))) {}

  void run() const {
    Pipeline{
        .chunks = divide_up(longest_of(shards_), length_),
        .lane_bytes = 2 * slot_bytes() * team_.size(),
        .launch = std::bind_front(&Reducescatter::exchange, this),
        .finish = std::bind_front(&Reducescatter::add, this),
    }
        .run(context_, team_);
  }

 private:
  [[nodiscard]] bool is_local(int rank) const {
    return context_.topology.host_of(rank) == context_.topology.host_of(rank_);
  }
  [[nodiscard]] Range range_of(std::size_t chunk, int owner) const {
    return shards_[owner].input().all().slice(chunk, length_);
  }
  // Leaves out the owner's neighbours, which send it floats and so are in no antithetic pair.
  [[nodiscard]] int distance_from_host(int distance) const {
    const auto host_at = [&](int steps) {
      return context_.topology.host_of(team_.ranks[(team_.index + steps) % team_.size()]);
    };
    while (host_at(distance - 1) == host_at(distance)) --distance;
    return distance;
  }
  // A lane has a slot for what comes from each rank, and then one for what goes to each.
  [[nodiscard]] std::size_t slot_bytes() const {
    return divide_up(length_ / Codec::kBlock * block_bytes_, sizeof(float)) * sizeof(float);
  }
  [[nodiscard]] std::size_t bytes_with(int peer, Range range) const {
    return is_local(peer) ? range.count * sizeof(float) : codec_.bytes_for(range.count);
  }

  ChunkTask exchange(std::size_t chunk, Wire& wire, std::byte* lane) const {
    for (int distance = 1; distance < team_.size(); ++distance) {
      const int sender = team_.ranks[wire.wrap(team_.index - distance)];
      wire.receive(team_.index - distance,
                   {lane + sender * slot_bytes(), bytes_with(sender, range_of(chunk, rank_))});

      const int owner = team_.ranks[wire.wrap(team_.index + distance)];
      const Shard& shard = shards_[owner];
      const Range range = range_of(chunk, owner);
      std::byte* slot = lane + (team_.size() + owner) * slot_bytes();
      const std::byte* floats = shard.input().read(range, is_local(owner) ? slot : floats_);
      if (is_local(owner)) {
        wire.send(team_.index + distance, {floats, bytes_with(owner, range)});
      } else {
        wire.send(team_.index + distance,
                  {slot, shard.encode(codec_, distance_from_host(distance), range, floats, slot)});
      }
    }
    co_await WaitAll();
  }

  void add(std::size_t chunk, const std::byte* lane) const {
    const Range range = range_of(chunk, rank_);
    shards_[rank_].input().gather(range, floats_);
    for (int sender = 0; sender < team_.size(); ++sender) {
      const std::array<const std::byte*, 2> sources{floats_, lane + sender * slot_bytes()};
      if (!is_local(sender)) {
        codec_.decode_and_add(sources[1], floats_, range.count);
      } else if (sender != rank_) {
        reduce(reduction_.partial(), sources, floats_, range.count);
      }
    }
    const std::byte* sum = floats_;
    const Fused& output = shards_[rank_].output();
    reduce(reduction_, {&sum, 1}, output.prepare(range, floats_), range.count);
    output.commit(range, floats_);
  }

  Context& context_;
  Codec codec_;
  Reduction reduction_;
  std::span<const Shard> shards_;
  const Team& team_;
  int rank_;
  std::size_t block_bytes_;  // The most, since the ranks of one host send each other floats.
  std::size_t length_;
  std::byte* floats_;
};

}  // namespace

std::size_t allreduce_shards(const Topology& topology) {
  return topology.host_count() == 2 ? 1 : topology.host_count();
}

Route quantized_allreduce(Context& context, Codec codec, const Reduction& reduction,
                          std::span<Shard> shards) {
  const Topology& topology = context.topology;
  for (Shard& shard : shards) shard.pad_to_multiple_of(Codec::kBlock * topology.smallest_host());
  const bool is_two_level = topology.largest_host() > 1;
  if (shards.size() == 1) {
    if (shards[0].count() > 0) PairAllreduce(context, codec, reduction, shards[0]).run();
    return {Algorithm::kRecursiveDoubling, is_two_level};
  }
  if (longest_of(shards) > 0) Allreduce(context, codec, reduction, shards).run();
  return {Algorithm::kDirect, is_two_level};
}

Route quantized_reducescatter(Context& context, Codec codec, const Reduction& reduction,
                              std::span<const Shard> shards) {
  if (longest_of(shards) > 0) Reducescatter(context, codec, reduction, shards).run();
  return {Algorithm::kDirect};
}

}  // namespace ringfuse
