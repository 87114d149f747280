#include "core/process.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <string>

#include "core/text.h"

namespace ringfuse {
namespace {

namespace fs = std::filesystem;

constexpr double kNoQuota = std::numeric_limits<double>::infinity();

// 0 if it has none, or has gone.
pid_t parent_of(pid_t process) {
  std::ifstream status(cat("/proc/", process, "/status"));
  pid_t parent = 0;
  for (std::string word; status >> word && word != "PPid:";) {
  }
  status >> parent;
  return parent;
}

// "max" and -1 mean none.
double quota_in(const fs::path& group) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : kNoQuota;
}

}  // namespace

std::vector<pid_t> ancestors() {
  std::vector<pid_t> found;
  for (pid_t next = getppid(); next > 0; next = parent_of(next)) found.push_back(next);
  return found;
}

// As in python/ringfuse/_base/cgroup.py. In a container only the last ancestor's folder exists.
double cpu_quota(const fs::path& root) {
  double tightest = kNoQuota;
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(lines, number, ':') &&
                                              std::getline(lines, controllers, ':') &&
                                              std::getline(lines, path);) {
    const bool is_unified = controllers.empty();
    if (!is_unified && cat(',', controllers, ',').find(",cpu,") == std::string::npos) continue;
    const fs::path mount = root / (is_unified ? "sys/fs/cgroup" : "sys/fs/cgroup/cpu");
    for (fs::path group = fs::path(path).relative_path();; group = group.parent_path()) {
      tightest = std::min(tightest, quota_in(mount / group));
      if (group.empty()) break;
    }
  }
  return tightest;
}

}  // namespace ringfuse
