#include "transport/mpi_library.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <vector>

#include "core/os/module.h"
#include "core/os/process.h"
#include "core/text.h"
#include "ringfuse/errors.h"

namespace ringfuse {
namespace {

namespace fs = std::filesystem;

// Global, because the module and some of MPI's own plug-ins expect its symbols.
constexpr int kFlags = RTLD_NOW | RTLD_GLOBAL;

// Those of the interface that the launcher's variables speak for come first.
std::vector<std::string> library_names() {
  std::vector<std::string> names{"libmpi.so.40", "libmpi.so.12", "libmpich.so.12",
                                 "libmpi_cray.so.12"};
  if (std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr) {
    names.resize(1);
  } else if (std::getenv("PMI_SIZE") != nullptr) {
    std::ranges::rotate(names, names.begin() + 1);
  }
  return names;
}

// The daemon or the mpirun that started this process; or else, as under srun, the PATH's mpirun.
fs::path launcher_program() {
  std::error_code ignored;
  for (const pid_t ancestor : ancestors()) {
    fs::path program = fs::read_symlink(cat("/proc/", ancestor, "/exe"), ignored);
    const std::string name = program.filename();
    if (name.starts_with("orte") || name.starts_with("prte") || name.starts_with("hydra_")) {
      return program;
    }
  }
  const char* folders = std::getenv("PATH");
  std::istringstream path(folders == nullptr ? "" : folders);
  for (std::string folder; std::getline(path, folder, ':');) {
    const fs::path program = fs::path(folder) / "mpirun";
    if (program.is_absolute() && access(program.c_str(), X_OK) == 0) {
      return fs::canonical(program, ignored);
    }
  }
  return {};
}

// Beside the launcher, and then wherever the system's loader looks.
std::vector<std::string> library_candidates() {
  const char* given = std::getenv("RINGFUSE_MPI_LIBRARY");
  if (given != nullptr && *given != '\0') return {given};
  const fs::path prefix = launcher_program().parent_path().parent_path();
  const std::vector<std::string> names = library_names();
  std::vector<std::string> candidates;
  for (const std::string& name : prefix.empty() ? std::vector<std::string>() : names) {
    for (const char* folder : {"lib", "lib64", "lib/release"}) {
      const fs::path library = prefix / folder / name;
      if (access(library.c_str(), R_OK) == 0) candidates.push_back(library);
    }
  }
  candidates.insert(candidates.end(), names.begin(), names.end());
  return candidates;
}

bool has_symbol(const char* name) { return dlsym(RTLD_DEFAULT, name) != nullptr; }

void load_library() {
  if (has_symbol("MPI_Init_thread")) return;
  for (const std::string& name : library_names()) {
    if (dlopen(name.c_str(), kFlags | RTLD_NOLOAD) != nullptr) return;  // As mpi4py's.
  }
  std::string failures;
  for (const std::string& candidate : library_candidates()) {
    if (dlopen(candidate.c_str(), kFlags) != nullptr) return;
    failures += cat(failures.empty() ? "" : "; ", dlerror());
  }
  throw Error(cat("no MPI library loads (", failures,
                  "). Put its folder on LD_LIBRARY_PATH, or name it in RINGFUSE_MPI_LIBRARY"));
}

const MpiModule* load_module() {
  load_library();
  const bool is_open_mpi = has_symbol("ompi_mpi_comm_world");
  if (!is_open_mpi && !has_symbol("MPIR_Dup_fn")) {
    throw Error("this process's MPI library has neither Open MPI's interface nor MPICH's");
  }
  void* entry = find_in_module(is_open_mpi ? "libringfuse_mpi_open.so" : "libringfuse_mpi_mpich.so",
                               "ringfuse_mpi_module", RTLD_NOW);
  if (entry == nullptr) throw Error(cat("Ringfuse's MPI module did not load: ", dlerror()));
  return reinterpret_cast<decltype(&ringfuse_mpi_module)>(entry)();
}

}  // namespace

const MpiModule& load_mpi() {
  static const MpiModule* const module = load_module();
  return *module;
}

}  // namespace ringfuse
