#include "transport/rank_claim.h"

#include <unistd.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <vector>

#include "core/hash.h"
#include "core/os/process.h"
#include "core/text.h"
#include "net/local_socket.h"
#include "ringfuse/errors.h"
#include "transport/launcher.h"

namespace ringfuse {
namespace {

// A process that has the same values as an ancestor has inherited them, and not been launched.
std::vector<const char*> variables_of(Launcher launcher) {
  switch (launcher) {
    case Launcher::kNone:
      break;
    case Launcher::kTorch:
      return {"TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "RANK"};
    case Launcher::kAgent:
      return {"RINGFUSE_AGENT"};
    case Launcher::kMpi:
      return {"PMIX_NAMESPACE", "PMIX_RANK",    "OMPI_COMM_WORLD_RANK",
              "PMI_RANK",       "SLURM_JOB_ID", "SLURM_STEP_ID"};
  }
  return {};
}

}  // namespace

// The mark is a socket's name. A variable would miss a child whose environment was copied earlier.
void claim_rank() {
  const std::vector<const char*> variables = variables_of(find_launcher());
  if (variables.empty()) return;
  Hash launch;
  for (const char* variable : variables) {
    const char* value = std::getenv(variable);
    launch.add(value == nullptr ? "" : value);
  }
  const auto mark_of = [&](pid_t process) {
    return cat("ringfuse-claim-", launch.value(), '-', process);
  };
  for (const pid_t ancestor : ancestors()) {
    if (!is_bound_locally(mark_of(ancestor))) continue;
    throw Error(cat("process ", ancestor, " has joined the job as this rank, so a process that it ",
                    "starts cannot call init too. With multiprocessing, call init under ",
                    "`if __name__ == '__main__':`"));
  }
  static std::mutex mutex;
  static std::map<std::string, FileDescriptor> marks;
  const std::lock_guard lock(mutex);
  const std::string own = mark_of(getpid());
  if (!marks.contains(own)) marks.emplace(own, bind_locally(own));
}

}  // namespace ringfuse
