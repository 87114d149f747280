#include "diagnostics/failure_record.h"

#include <fnmatch.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <set>

#include "core/os/thread.h"
#include "core/text.h"
#include "ringfuse/errors.h"

namespace ringfuse {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kJobsKept = 50;

// Other ranks do the same meanwhile, so errors are expected.
void remove_oldest(const fs::path& folder, const fs::path& spared) {
  std::error_code ignored;
  std::set<fs::path> others;  // Their names start with the time.
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const bool is_record =
        fnmatch(R"(2???????-??????-????????)", entry.path().filename().c_str(), 0) == 0;
    if (is_record && entry.path() != spared) others.insert(entry.path());
  }
  while (others.size() >= kJobsKept)
    fs::remove_all(others.extract(others.begin()).value(), ignored);
}

}  // namespace

std::string save_failure_record(const std::string& folder, const RankSnapshot& snapshot) {
  const fs::path job = fs::path(folder) / snapshot.job;
  fs::create_directories(job);
  fs::permissions(job, fs::perms::owner_all);
  const fs::path path = job / cat("rank-", snapshot.rank, ".json");
  const fs::path part = job / cat("rank-", snapshot.rank, '.', thread_id(), ".part");
  if (!(std::ofstream(part) << snapshot.to_json() << '\n' << std::flush)) {
    throw Error(with_errno("cannot write " + part.string()));
  }
  fs::rename(part, path);
  remove_oldest(folder, job);
  return path;
}

}  // namespace ringfuse
