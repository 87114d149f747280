#include "exec/gpu/gpu_transfer.h"

#include <algorithm>
#include <stdexcept>

#include "core/strided.h"
#include "cuda/sequence.h"

namespace ringfuse {
namespace {

using cuda::Sequence;

// What a collective sends and receives: one of each, or one for each rank.
template <class T>
struct Sides {
  std::vector<T> outgoing;
  std::vector<T> incoming;
};

// Dense memory in the wire's format.
struct Block {
  std::byte* data;
  std::size_t scalars;
};

Sides<Range> ranges_of(const Member& member, int size) {
  const KindTraits& traits = member.operation->traits();
  return {traits.scatters ? member.outgoing(size) : std::vector{Range{0, member.input().count()}},
          traits.gathers ? member.incoming() : std::vector{Range{0, member.output().count()}}};
}

// All ranks skip the same empty messages.
void call_nccl(const GpuTransfer& transfer, const Sides<Block>& blocks, cuda::Api& api,
               cuda::Comm comm) {
  const cuda::NcclReduction reduction = transfer.format.reduction;
  Stream stream = transfer.stream;
  const Block& from = blocks.outgoing[0];
  const Block& to = blocks.incoming[0];
  const std::size_t width = transfer.format.wire_bytes();
  const std::size_t count = to.scalars * transfer.format.words();
  const bool even = std::all_of(blocks.incoming.begin(), blocks.incoming.end(),
                                [&](const Block& block) { return block.scalars == to.scalars; });
  const Operation& first = transfer.batch.first();
  if (even && count == 0 && !first.traits().has_splits) return;
  switch (first.kind) {
    case Kind::kAllreduce:
      return api.allreduce(from.data, to.data, count, reduction, comm, stream);
    case Kind::kReducescatter:
      return api.reducescatter(from.data, to.data, count, reduction, comm, stream);
    case Kind::kAllgather:
      if (even) return api.allgather(from.data, to.data, to.scalars * width, comm, stream);
      for (int peer = 0; peer < transfer.hosts.size(); ++peer) {
        const auto [data, scalars] = blocks.incoming[peer];
        const void* source = peer == transfer.hosts.rank() ? from.data : data;
        if (scalars > 0) api.broadcast(source, data, scalars * width, peer, comm, stream);
      }
      return;
    case Kind::kAlltoall:
    case Kind::kGather:
    case Kind::kScatter:
      for (int peer = 0; peer < transfer.hosts.size(); ++peer) {
        const Block& mine = blocks.outgoing[peer];
        const Block& theirs = blocks.incoming[peer];
        if (mine.scalars > 0) api.send(mine.data, mine.scalars * width, peer, comm, stream);
        if (theirs.scalars > 0)
          api.receive(theirs.data, theirs.scalars * width, peer, comm, stream);
      }
      return;
    case Kind::kBroadcast:
      return api.broadcast(from.data, to.data, to.scalars * width, transfer.root, comm, stream);
    case Kind::kReduce:
      return api.reduce(from.data, to.data, count, reduction, transfer.root, comm, stream);
    case Kind::kSend:
      return api.send(from.data, from.scalars * width, transfer.root, comm, stream);
    case Kind::kRecv:
      return api.receive(to.data, to.scalars * width, transfer.root, comm, stream);
    case Kind::kBarrier:
    case Kind::kJoin:
      throw std::logic_error(first.title() + " has no tensors to transfer");
  }
}

std::vector<Block> blocks_in(const TensorView& tensor, std::span<const Range> ranges) {
  const std::size_t element = size_of(tensor.dtype);
  std::vector<Block> blocks;
  for (const Range range : ranges) {
    blocks.push_back({static_cast<std::byte*>(tensor.data) + range.begin * element,
                      range.count * (is_complex(tensor.dtype) ? 2 : 1)});
  }
  return blocks;
}

// For the members that go in place, each one's output does the fusion buffer's job.
void scale_in_output(const GpuTransfer& transfer, cuda::Api& api,
                     const cuda::Conversion& conversion) {
  if (copies_bits(conversion)) return;
  for (const Member* member : transfer.in_place) {
    const TensorView& tensor = conversion.packs ? member->input() : member->output();
    Sequence sequence;
    sequence.append(tensor, {0, tensor.count()});
    sequence.copy(api, transfer.stream, conversion, sequence.all(),
                  static_cast<std::byte*>(member->output().data));
  }
}

void call_nccl_in_place(const GpuTransfer& transfer, cuda::Api& api, cuda::Comm comm) {
  for (const Member* member : transfer.in_place) {
    const Sides<Range> ranges = ranges_of(*member, transfer.hosts.size());
    const TensorView& from = copies_bits(transfer.format.pack) ? member->input() : member->output();
    call_nccl(transfer,
              {blocks_in(from, ranges.outgoing), blocks_in(member->output(), ranges.incoming)}, api,
              comm);
  }
}

Sides<Sequence> sequences_of(const GpuTransfer& transfer) {
  const auto append = [](auto& sequences, const TensorView& tensor, std::span<const Range> ranges) {
    sequences.resize(ranges.size());
    for (std::size_t i = 0; i < ranges.size(); ++i) sequences[i].append(tensor, ranges[i]);
  };
  Sides<Sequence> sequences;
  for (const Member* member : transfer.fused) {
    const Sides<Range> ranges = ranges_of(*member, transfer.hosts.size());
    append(sequences.outgoing, member->input(), ranges.outgoing);
    append(sequences.incoming, member->output(), ranges.incoming);
  }
  return sequences;
}

// The same on all ranks.
std::size_t longest_of(const GpuTransfer& transfer, const Sides<Sequence>& sequences) {
  const Operation& first = transfer.batch.first();
  std::size_t longest = 0;
  if (first.traits().has_splits) {
    longest = std::size_t(first.longest_split) * row_length(first.inputs[0]) *
              (is_complex(first.inputs[0].dtype) ? 2 : 1);
  }
  for (const auto* side : {&sequences.outgoing, &sequences.incoming}) {
    for (const Sequence& sequence : *side) longest = std::max(longest, sequence.all().count);
  }
  return longest;
}

// The buffer has an equal slot for each sequence, and the sequences pass through in pieces. The
// tensors that go in place share the first one's group. Returns whether there was one.
bool launch_fused(const GpuTransfer& transfer, cuda::Clique& clique) {
  const Sides<Sequence> sequences = sequences_of(transfer);
  const Kind kind = transfer.batch.first().kind;
  const bool only_receives =
      kind == Kind::kRecv || (kind == Kind::kBroadcast && transfer.root != transfer.hosts.rank());
  const bool shares_a_slot = !traits_of(kind).scatters && !traits_of(kind).gathers;
  const std::size_t first_incoming = shares_a_slot ? 0 : sequences.outgoing.size();
  const std::size_t slots = first_incoming + sequences.incoming.size();
  const std::size_t width = transfer.format.wire_bytes();
  const std::size_t most =
      clique.buffer().size() / width / slots / cuda::kVectorBytes * cuda::kVectorBytes;

  const Range whole{0, longest_of(transfer, sequences)};
  for (const Range piece : whole.slices(most)) {
    const std::size_t slot = Sequence::aligned(piece.count);
    const auto blocks_of = [&](std::span<const Sequence> side, std::size_t first_slot) {
      std::vector<Block> blocks;
      for (const Sequence& sequence : side) {
        const std::size_t exact = sequence.all().slice(piece.begin / most, most).count;
        blocks.push_back({clique.buffer().data() + (first_slot + blocks.size()) * slot * width,
                          traits_of(kind).has_splits ? exact : slot});
      }
      return blocks;
    };
    const auto copy = [&](const cuda::Conversion& conversion, std::span<const Sequence> side,
                          std::span<const Block> blocks) {
      for (std::size_t i = 0; i < side.size(); ++i) {
        side[i].copy(clique.gpu().api(), transfer.stream, conversion, piece, blocks[i].data);
      }
    };
    const Sides<Block> blocks{blocks_of(sequences.outgoing, 0),
                              blocks_of(sequences.incoming, first_incoming)};
    if (!only_receives) copy(transfer.format.pack, sequences.outgoing, blocks.outgoing);
    clique.group([&](cuda::Api& api, cuda::Comm comm) {
      if (piece.begin == 0) call_nccl_in_place(transfer, api, comm);
      call_nccl(transfer, blocks, api, comm);
    });
    copy(transfer.format.unpack, sequences.incoming, blocks.incoming);
  }
  return !whole.empty();
}

cuda::Format format_of(const Batch& batch, int ranks) {
  if (!batch.first().traits().reduces) return cuda::Format::for_moving(batch.dtype());
  return cuda::Format::for_reducing(batch.dtype(), batch.wire_dtype(), batch.first().options,
                                    ranks);
}

}  // namespace

GpuTransfer::GpuTransfer(const Batch& of, const Topology& ranks, std::span<const int> job_ranks)
    : batch(of), hosts(ranks), root(of.root_in(job_ranks)), format(format_of(of, ranks.size())) {}

bool GpuTransfer::allows_in_place(const Member& member) const {
  // The outputs of these two have no room for a scaled input.
  const Kind kind = member.operation->kind;
  const bool scatters = kind == Kind::kReducescatter;
  const bool needs_buffer = (scatters && member.input().shape[0] % hosts.size() != 0) ||
                            ((scatters || kind == Kind::kReduce) && !copies_bits(format.pack));
  return format.keeps_dtype() && !needs_buffer && !is_adasum() && !member.operation->stands_in &&
         is_dense(member.input()) && is_dense(member.output());
}

// On one host it is just the average.
bool GpuTransfer::is_adasum() const {
  return batch.first().options.op == ReduceOp::kAdasum && hosts.host_count() > 1;
}

void launch_transfer(const GpuTransfer& transfer, cuda::Clique& clique) {
  if (transfer.is_adasum()) return launch_adasum(transfer, clique);
  scale_in_output(transfer, clique.gpu().api(), transfer.format.pack);
  if (transfer.fused.empty() || !launch_fused(transfer, clique)) {
    clique.group([&](cuda::Api& api, cuda::Comm comm) { call_nccl_in_place(transfer, api, comm); });
  }
  scale_in_output(transfer, clique.gpu().api(), transfer.format.unpack);
}

}  // namespace ringfuse
