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
void call_nccl(const GpuTransfer& transfer, cuda::NcclReduction reduction,
               const Sides<Block>& blocks, cuda::Api& api, cuda::Comm comm, Stream stream) {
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

void launch_in_place(const GpuTransfer& transfer, cuda::Clique& clique, Waiter& waiter) {
  clique.group(waiter, [&](cuda::Api& api, cuda::Comm comm, Stream stream) {
    for (const Member* member : transfer.in_place) {
      const Sides<Range> ranges = ranges_of(*member, transfer.hosts.size());
      call_nccl(transfer, transfer.format.in_place.value(),
                {blocks_in(member->input(), ranges.outgoing),
                 blocks_in(member->output(), ranges.incoming)},
                api, comm, stream);
    }
  });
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

// The buffer has an equal slot for each sequence, and the sequences pass through in pieces.
void launch_fused(const GpuTransfer& transfer, cuda::Clique& clique, Waiter& waiter) {
  const Sides<Sequence> sequences = sequences_of(transfer);
  const Kind kind = transfer.batch.first().kind;
  const bool shares_a_slot = !traits_of(kind).scatters && !traits_of(kind).gathers;
  const std::size_t first_incoming = shares_a_slot ? 0 : sequences.outgoing.size();
  const std::size_t slots = first_incoming + sequences.incoming.size();
  const std::size_t width = transfer.format.wire_bytes();
  const std::size_t most =
      clique.buffer().size() / width / slots / cuda::kVectorBytes * cuda::kVectorBytes;

  cuda::Gpu& gpu = clique.gpu();
  for (const Range piece : Range{0, longest_of(transfer, sequences)}.slices(most)) {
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
        side[i].copy(gpu.api(), gpu.stream(), conversion, piece, blocks[i].data);
      }
    };
    const Sides<Block> blocks{blocks_of(sequences.outgoing, 0),
                              blocks_of(sequences.incoming, first_incoming)};
    if (kind != Kind::kBroadcast || transfer.root == transfer.hosts.rank()) {
      copy(transfer.format.pack, sequences.outgoing, blocks.outgoing);
    }
    clique.group(waiter, [&](cuda::Api& api, cuda::Comm comm, Stream stream) {
      call_nccl(transfer, transfer.format.in_buffer, blocks, api, comm, stream);
    });
    copy(transfer.format.unpack, sequences.incoming, blocks.incoming);
  }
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
  const bool uneven =
      member.operation->kind == Kind::kReducescatter && member.input().shape[0] % hosts.size() != 0;
  return format.in_place && !uneven && !is_adasum() && !member.operation->stands_in &&
         is_dense(member.input()) && is_dense(member.output());
}

// On one host it is just the average.
bool GpuTransfer::is_adasum() const {
  return batch.first().options.op == ReduceOp::kAdasum && hosts.host_count() > 1;
}

void launch_transfer(const GpuTransfer& transfer, cuda::Clique& clique, Waiter& waiter) {
  if (transfer.is_adasum()) return launch_adasum(transfer, clique, waiter);
  if (!transfer.in_place.empty()) launch_in_place(transfer, clique, waiter);
  if (!transfer.fused.empty()) launch_fused(transfer, clique, waiter);
}

}  // namespace ringfuse
