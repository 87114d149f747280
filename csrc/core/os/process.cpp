#include "core/os/process.h"

#include <unistd.h>

#include <fstream>
#include <string>

#include "core/text.h"

namespace ringfuse {
namespace {

// 0 if it has none, or has gone.
pid_t parent_of(pid_t process) {
  std::ifstream status(cat("/proc/", process, "/status"));
  pid_t parent = 0;
  for (std::string word; status >> word && word != "PPid:";) {
  }
  status >> parent;
  return parent;
}

}  // namespace

std::vector<pid_t> ancestors() {
  std::vector<pid_t> found;
  for (pid_t next = getppid(); next > 0; next = parent_of(next)) found.push_back(next);
  return found;
}

}  // namespace ringfuse
