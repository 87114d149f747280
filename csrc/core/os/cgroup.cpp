// As in python/ringfuse/_base/cgroup.py, which the launcher's agents use without loading the core.
#include "core/os/cgroup.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <string>

#include "core/text.h"

namespace ringfuse {
namespace {

namespace fs = std::filesystem;

constexpr double kNoQuota = std::numeric_limits<double>::infinity();

// "max" and -1 mean none.
double cores_in(const fs::path& group) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : kNoQuota;
}

double bytes_in(const fs::path& group) {
  double bytes = 0;
  if (!(std::ifstream(group / "memory.max") >> bytes)) {
    std::ifstream(group / "memory.limit_in_bytes") >> bytes;
  }
  return bytes > 0 ? bytes : kNoQuota;
}

// Over the group and its ancestors. In a container only the last ancestor's folder exists.
double tightest(const fs::path& root, const std::string& controller,
                double (*quota_in)(const fs::path&)) {
  double least = kNoQuota;
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(lines, number, ':') &&
                                              std::getline(lines, controllers, ':') &&
                                              std::getline(lines, path);) {
    const bool is_unified = controllers.empty();
    const bool has_it =
        cat(',', controllers, ',').find(cat(',', controller, ',')) != std::string::npos;
    if (!is_unified && !has_it) continue;
    const fs::path mount = root / "sys/fs/cgroup" / (is_unified ? "" : controller);
    for (fs::path group = fs::path(path).relative_path();; group = group.parent_path()) {
      least = std::min(least, quota_in(mount / group));
      if (group.empty()) break;
    }
  }
  return least;
}

}  // namespace

double cpu_quota(const fs::path& root) { return tightest(root, "cpu", cores_in); }

double memory_quota(const fs::path& root) { return tightest(root, "memory", bytes_in); }

}  // namespace ringfuse
