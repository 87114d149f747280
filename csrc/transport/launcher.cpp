#include "transport/launcher.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <optional>

#include "control/agent_client.h"
#include "core/hash.h"
#include "core/text.h"
#include "ringfuse/errors.h"
#include "transport/file_rendezvous.h"
#include "transport/in_process.h"
#include "transport/members.h"
#include "transport/mpi_library.h"
#include "transport/rank_claim.h"
#include "transport/tcp_rendezvous.h"

namespace ringfuse {
namespace {

struct Launch {
  const char* variable;
  long size;  // 0 if the launcher does not say
};

long number_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text == nullptr ? 0 : std::strtol(text, nullptr, 10);
}

std::string text_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text == nullptr ? "" : text;
}

std::optional<Launch> find_mpi_launch() {
  // Slurm's count is the step's: SLURM_NTASKS is also set in a batch script that ran no `srun`.
  for (const char* variable : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const long size = number_in(variable); size > 0) return Launch{variable, size};
  }
  if (std::getenv("PMIX_RANK") != nullptr) return Launch{"PMIX_RANK", 0};
  return std::nullopt;
}

const MpiModule& mpi_since(const std::string& why) {
  try {
    return load_mpi();
  } catch (const Error& error) {
    throw Error(cat(why, ", but ", error.what()));
  }
}

// srun gives MPI nothing to start with by default, and where it does, there may be no MPI.
bool is_srun_without_mpi(const Settings& settings) {
  if (number_in("SLURM_STEP_NUM_TASKS") < 2 || std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr) {
    return false;
  }
  if (std::getenv("PMIX_RANK") == nullptr && std::getenv("PMI_SIZE") == nullptr) return true;
  if (std::getenv("MPI_LOCALRANKID") != nullptr) return false;  // Hydra is the inner launcher.
  try {
    load_mpi();
    return false;
  } catch (const Error& error) {
    const Log log{settings.log_level, int(number_in("SLURM_PROCID"))};
    if (log.rank == 0) log(LogLevel::kWarning, "the job runs over TCP, since ", error.what());
    return true;
  }
}

std::vector<int> members_of(const Membership& membership, int rank, int size) {
  check_members(membership.ranks, rank, size);
  if (!membership.ranks.empty()) return membership.ranks;
  std::vector<int> all(std::max(size, 0));
  std::iota(all.begin(), all.end(), 0);
  return all;
}

std::unique_ptr<Transport> open_agents(const Settings& settings, const Membership& membership) {
  if (settings.elastic) {
    throw Error(
        "this job is elastic, and a rank can join it only through ringfuse.init or hvd.init, "
        "not from C++ or torch.distributed");
  }
  const int rank = int(number_in("HOROVOD_RANK"));
  const auto members = members_of(membership, rank, int(number_in("HOROVOD_SIZE")));
  return open_tcp_transport(agent_rendezvous(settings.agent, rank, members, settings.init_timeout),
                            settings);
}

std::unique_ptr<Transport> open_sruns(const Settings& settings, const Membership& membership) {
  const int task = int(number_in("SLURM_PROCID"));
  const auto members = members_of(membership, task, int(number_in("SLURM_STEP_NUM_TASKS")));
  Hash others;
  others.add(text_in("SLURM_CLUSTER_NAME")).add(text_in("SLURM_RESTART_COUNT"));
  for (const int member : members) others.add(std::uint64_t(member));
  const std::string name = cat(number_in("SLURM_JOB_ID"), '.', number_in("SLURM_STEP_ID"), '-',
                               std::hex, others.value());
  const auto rank = int(std::ranges::find(members, task) - members.begin());
  return open_tcp_transport(file_rendezvous(settings, name, rank, int(members.size())), settings);
}

std::unique_ptr<Transport> open_launchers(const Settings& settings, const Membership& membership) {
  const Launcher launcher = find_launcher();
  if (launcher == Launcher::kTorch) {
    throw Error(
        "torchrun started this process, or WORLD_SIZE is set, and only Python can reach torch's "
        "store: call ringfuse.init, or pass a Rendezvous");
  }
  claim_rank();
  if (launcher == Launcher::kAgent) return open_agents(settings, membership);
  const std::optional<Launch> launch = find_mpi_launch();
  if (!launch && number_in("HOROVOD_SIZE") > 1) {
    throw Error(
        "HOROVOD_SIZE is set, so Horovod's own launcher seems to have started this process; use "
        "`ringfuse run`, which takes the same options");
  }
  if (!launch || launch->size == 1) {
    check_members(membership.ranks, 0, 1);
    return std::move(make_in_process_transports(1).front());
  }
  if (is_srun_without_mpi(settings)) return open_sruns(settings, membership);
  std::unique_ptr<Transport> transport =
      mpi_since(cat("an MPI launcher started this process (", launch->variable, " is set)"))
          .open_transport(settings, membership);
  if (membership.ranks.empty() && launch->size != 0 && transport->size() != launch->size) {
    throw Error(
        cat(launch->variable, " says that the job has ", launch->size, " ranks, but MPI sees ",
            transport->size(),
            ". Name the launcher's own library in RINGFUSE_MPI_LIBRARY, or use srun --mpi=pmix."));
  }
  return transport;
}

}  // namespace

// The innermost launcher counts: `srun` often starts `torchrun`, or `ringfuse run`.
Launcher find_launcher() {
  if (std::getenv("TORCHELASTIC_RUN_ID") != nullptr) return Launcher::kTorch;
  if (std::getenv("RINGFUSE_AGENT_RENDEZVOUS") != nullptr) return Launcher::kAgent;
  const std::optional<Launch> mpi = find_mpi_launch();
  // A Slurm step of one task may start a process for each GPU, and give those torch's variables.
  if (mpi && (mpi->size != 1 || number_in("OMPI_COMM_WORLD_SIZE") == 1)) return Launcher::kMpi;
  const bool has_peers = !text_in("WORLD_SIZE").empty() && number_in("WORLD_SIZE") != 1;
  return has_peers ? Launcher::kTorch : Launcher::kNone;
}

std::unique_ptr<Transport> open_transport(const Settings& settings, const Membership& membership) {
  if (membership.rendezvous) return open_tcp_transport(*membership.rendezvous, settings);
  if (membership.mpi_communicator) {
    return mpi_since("the job is to be an MPI communicator").open_transport(settings, membership);
  }
  return open_launchers(settings, membership);
}

}  // namespace ringfuse
