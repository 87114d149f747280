// The vectors are combined up one binary tree, whose lower levels lie within a host and only add.
// Rank 0 broadcasts the result. The dot products span whole tensors, so these cannot pass through
// the fusion buffer in pieces.
#include "cuda/sequence.h"
#include "exec/gpu/gpu_transfer.h"

namespace ringfuse {
namespace {

using cuda::AdasumStep;

// The scratch memory holds this rank's vector, then a peer's, then the dot products.
struct Layout {
  explicit Layout(const Batch& batch)
      : dtype(batch.dtype() == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32) {
    for (const Member& member : batch.members) {
      inputs.append(member.input(), {0, member.input().count()});
      outputs.append(member.output(), {0, member.output().count()});
    }
    vector_bytes = cuda::Sequence::aligned(inputs.all().count) * size_of(dtype);
  }

  DType dtype;
  cuda::Sequence inputs;
  cuda::Sequence outputs;
  std::size_t vector_bytes;
};

}  // namespace

std::size_t adasum_scratch_bytes(const GpuTransfer& transfer) {
  return 2 * Layout(transfer.batch).vector_bytes + AdasumStep::kMostBlocks * sizeof(AdasumDots);
}

void launch_adasum(const GpuTransfer& transfer, cuda::Clique& clique) {
  const Layout layout(transfer.batch);
  const std::size_t bytes = layout.vector_bytes;
  if (bytes == 0) return;
  auto* mine = static_cast<std::byte*>(transfer.scratch.data);
  std::byte* theirs = mine + bytes;
  cuda::Gpu& gpu = clique.gpu();
  Stream stream = transfer.stream;

  const auto combine_up = [&](const Team& team, AdasumDots* dots) {
    for (int distance = 1; distance < team.size() && team.index % distance == 0; distance *= 2) {
      const bool sends = team.index % (2 * distance) != 0;
      const int place = team.index + (sends ? -distance : distance);
      if (place >= team.size()) continue;
      clique.group([&](cuda::Api& api, cuda::Comm comm) {
        if (sends) return api.send(mine, bytes, team.ranks[place], comm, stream);
        api.receive(theirs, bytes, team.ranks[place], comm, stream);
      });
      if (sends) return;
      for (const cuda::Sequence::Run& run : layout.inputs.runs()) {
        const std::size_t at = run.position * size_of(layout.dtype);
        gpu.api().launch(AdasumStep{layout.dtype == DType::kFloat64, mine + at, theirs + at,
                                    run.scalars.count, dots},
                         stream);
      }
    }
  };

  const Topology& hosts = transfer.hosts;
  const ReduceOptions& options = transfer.batch.first().options;
  cuda::Conversion conversion{.tensor = transfer.batch.dtype(),
                              .wire = layout.dtype,
                              .packs = true,
                              .scale = options.prescale / hosts.local().size()};
  layout.inputs.copy(gpu.api(), stream, conversion, layout.inputs.all(), mine);
  combine_up(hosts.local(), nullptr);
  if (hosts.leaders().includes_me()) {
    combine_up(hosts.leaders(), reinterpret_cast<AdasumDots*>(theirs + bytes));
  }
  clique.group([&](cuda::Api& api, cuda::Comm comm) {
    api.broadcast(mine, mine, bytes, hosts.leaders().ranks[0], comm, stream);
  });
  conversion.packs = false;
  conversion.scale = options.postscale;
  layout.outputs.copy(gpu.api(), stream, conversion, layout.outputs.all(), mine);
}

}  // namespace ringfuse
