// Every shard goes straight to its owner, so a value is rounded once on its way there and, in an
// allreduce, once on its way back, for any number of hosts. A ring would round at each hop.
#include "collectives/quantized.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "collectives/host_steps.h"
#include "collectives/pipeline.h"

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

  void sum_within_host(std::size_t chunk, int owner, std::byte* sum) const {
    host_reduce_scatter(context_, reduction_.partial(), shards_[owner].input(), whole(chunk, owner),
                        coders_, sum);
  }

  // Returns the message, which is empty unless this rank codes.
  std::span<std::byte> encode_for(std::size_t chunk, int owner, std::byte* coded) const {
    const Shard& shard = shards_[owner];
    const Range range = mine(chunk, owner);
    if (context_.host.size() > 1) {
      sum_within_host(chunk, owner, floats_);
      return {coded, is_coder_ ? shard.encode(codec_, host_, range, floats_, coded) : coded};
    }
    std::byte* end = coded;
    for (const Range tile : range.slices(kTileValues)) {
      end = shard.encode(codec_, host_, tile, shard.input().read(tile, floats_), end);
    }
    return {coded, end};
  }

  ChunkTask launch(std::size_t chunk, Wire& wire, std::byte* lane) const {
    for (int distance = 1; distance < hosts_; ++distance) {
      const int owner = (host_ + distance) % hosts_;
      const std::span message =
          encode_for(chunk, owner, slot(lane, owner, mine(chunk, owner)).data());
      if (!is_coder_) continue;
      wire.receive(host_ - distance,
                   slot(lane, hosts_ + wire.wrap(host_ - distance), mine(chunk, host_)));
      wire.send(owner, message);
    }
    if (context_.host.size() > 1) sum_within_host(chunk, host_, lane);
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
      end = shards_[host_].encode(codec_, host_, tile, sum, end);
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
        wire.send(team_.index + distance, {slot, shard.encode(codec_, rank_, range, floats, slot)});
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

Route quantized_allreduce(Context& context, Codec codec, const Reduction& reduction,
                          std::span<Shard> shards) {
  const Topology& topology = context.topology;
  for (Shard& shard : shards) shard.pad_to_multiple_of(Codec::kBlock * topology.smallest_host());
  if (longest_of(shards) > 0) Allreduce(context, codec, reduction, shards).run();
  return {Algorithm::kDirect, topology.largest_host() > 1};
}

Route quantized_reducescatter(Context& context, Codec codec, const Reduction& reduction,
                              std::span<const Shard> shards) {
  if (longest_of(shards) > 0) Reducescatter(context, codec, reduction, shards).run();
  return {Algorithm::kDirect};
}

}  // namespace ringfuse
