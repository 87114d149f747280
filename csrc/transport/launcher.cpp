#include "transport/launcher.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <optional>

#include "core/text.h"
#include "ringfuse/errors.h"
#include "transport/in_process.h"
#include "transport/mpi_module.h"

namespace ringfuse {
namespace {

constexpr const char* kMpiModule = "libringfuse_mpi.so";

struct Launch {
  const char* variable;
  long size;  // 0 if the launcher does not say
};

long size_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text == nullptr ? 0 : std::strtol(text, nullptr, 10);
}

std::optional<Launch> find_mpi_launch() {
  // Slurm's count is the step's: SLURM_NTASKS is also set in a batch script that ran no `srun`.
  for (const char* variable : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const long size = size_in(variable); size > 0) return Launch{variable, size};
  }
  if (std::getenv("PMIX_RANK") != nullptr) return Launch{"PMIX_RANK", 0};
  return std::nullopt;
}

std::unique_ptr<Transport> open_mpi(const Launch& launch, const Settings& settings) {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&open_transport), &library);
  const auto path = std::filesystem::path(library.dli_fname).replace_filename(kMpiModule);
  // Global, because some builds of MPI load plug-ins that expect its symbols. Never closed.
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* entry = module == nullptr ? nullptr : dlsym(module, "ringfuse_open_mpi_transport");
  if (entry == nullptr) {
    throw Error(cat("an MPI launcher started this process (", launch.variable,
                    " is set), but Ringfuse's MPI module did not load: ", dlerror(),
                    ". Install Open MPI with its headers, then reinstall Ringfuse."));
  }
  const auto open = reinterpret_cast<decltype(&ringfuse_open_mpi_transport)>(entry);
  return std::unique_ptr<Transport>(open(!settings.mpi_threads_disable));
}

}  // namespace

std::unique_ptr<Transport> open_transport(const Settings& settings) {
  const std::optional<Launch> launch = find_mpi_launch();
  if (!launch || launch->size == 1) {
    if (std::getenv("TORCHELASTIC_RUN_ID") != nullptr && size_in("WORLD_SIZE") > 1) {
      throw Error("torchrun started this process, but Ringfuse needs mpirun or srun");
    }
    return std::move(make_in_process_transports(1).front());
  }
  std::unique_ptr<Transport> transport = open_mpi(*launch, settings);
  if (launch->size != 0 && transport->size() != launch->size) {
    throw Error(
        cat(launch->variable, " says that the job has ", launch->size, " ranks, but MPI sees ",
            transport->size(),
            ". Use the mpirun of the MPI that Ringfuse was built with, or srun --mpi=pmix."));
  }
  return transport;
}

}  // namespace ringfuse
