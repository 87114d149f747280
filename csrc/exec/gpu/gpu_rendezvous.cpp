#include "exec/gpu/gpu_rendezvous.h"

#include <algorithm>
#include <cstdlib>
#include <map>

#include "collectives/collectives.h"
#include "core/text.h"

namespace ringfuse {
namespace {

std::vector<std::string> share(Context& context, std::string_view text) {
  return exchange(context, std::as_bytes(std::span(text)));
}

std::vector<int> ranks_with(const Context& context, std::span<const std::string> values,
                            const std::string& value) {
  std::vector<int> ranks;
  for (std::size_t rank = 0; rank < values.size(); ++rank) {
    if (values[rank] == value) ranks.push_back(context.job_ranks[rank]);
  }
  return ranks;
}

std::string find_mixed_versions(Context& context, int version) {
  const std::string disagreement =
      format_disagreement(share(context, std::to_string(version)), context.job_ranks);
  if (disagreement.empty()) return {};
  return cat("the ranks have different releases of NCCL, which cannot talk to each other: ",
             disagreement, ". Install the same one on every host.");
}

// NCCL takes ranks with different NCCL_HOSTIDs for different hosts, and lets them share a GPU.
std::string find_shared_gpu(Context& context, const std::string& identity) {
  const char* host = std::getenv("NCCL_HOSTID");
  const std::vector<std::string> places =
      share(context, cat(identity, '\n', host == nullptr ? "" : host));
  std::map<std::string_view, int> users;
  for (const std::string& place : places) {
    if (++users[place] == 1) continue;
    return cat(
        format_ranks(ranks_with(context, places, place)), " use the same GPU (",
        place.substr(0, place.find('\n')),
        "), and NCCL needs one for each. Call torch.cuda.set_device(hvd.local_rank()) before "
        "making tensors, and start no more ranks on a host than it has GPUs.");
  }
  return {};
}

}  // namespace

std::string share_problems(Context& context, const std::string& own) {
  const std::vector<std::string> problems = share(context, own);
  for (const std::string& problem : problems) {
    if (problem.empty()) continue;
    return cat("on ", format_ranks(ranks_with(context, problems, problem)), ", ", problem);
  }
  return {};
}

GpuRendezvous rendezvous_on_gpus(Context& context, cuda::Gpus& gpus, int gpu,
                                 const Settings& settings) {
  std::shared_ptr<cuda::Clique> clique;
  int version = 0;
  std::string identity;
  std::string refusal;
  try {
    const std::shared_ptr<cuda::Gpu> own = gpus.get(gpu);
    const cuda::OnGpu on_gpu(own->api(), gpu);
    version = own->api().nccl_version();
    identity = own->api().identity_of(gpu);
    clique = std::make_shared<cuda::Clique>(own, settings);
  } catch (const Error& error) {
    refusal = error.what();
  }
  refusal = share_problems(context, refusal);
  if (refusal.empty()) refusal = find_mixed_versions(context, version);
  if (refusal.empty()) refusal = find_shared_gpu(context, identity);
  if (!refusal.empty()) return {nullptr, refusal};

  cuda::Api& api = clique->gpu().api();
  const cuda::OnGpu on_gpu(api, gpu);
  const int rank = context.topology.rank();
  cuda::CommId id = rank == 0 ? api.create_comm_id() : cuda::CommId();
  share(context, {id.data(), rank == 0 ? id.size() : 0})[0].copy(id.data(), id.size());
  gpus.watchdog().guard(clique);
  try {
    const cuda::Watchdog::InNccl in_nccl(gpus.watchdog(), "the first operation on a GPU");
    clique->connect(id, context.topology.size(), rank, context.host.waiter());
  } catch (const std::exception& error) {
    gpus.watchdog().fail(error.what());  // Before the clique goes, whose abort may have to wait.
    throw;
  }
  return {clique, {}};
}

}  // namespace ringfuse
