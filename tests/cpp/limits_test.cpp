#include <gmock/gmock.h>
#include <unistd.h>

#include <cmath>
#include <fstream>

#include "core/cgroup.h"
#include "core/text.h"
#include "support/job.h"

namespace ringfuse::test {
namespace {

namespace fs = std::filesystem;

double quota_with(const std::string& groups, const std::map<std::string, std::string>& files,
                  double (*read)(const fs::path&) = cpu_quota) {
  const fs::path root = fs::temp_directory_path() / cat("ringfuse-cgroup-", getpid());
  const auto write = [&](const fs::path& name, const std::string& text) {
    fs::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << '\n';
  };
  write("proc/self/cgroup", groups);
  for (const auto& [name, text] : files) write("sys/fs/cgroup/" + name, text);
  const double quota = read(root);
  fs::remove_all(root);
  return quota;
}

TEST(CpuQuota, IsTheTightestOfANestedGroupsAncestors) {
  EXPECT_EQ(quota_with("0::/pod/container/task", {{"cpu.max", "800000 100000"},
                                                  {"pod/cpu.max", "150000 100000"},
                                                  {"pod/container/cpu.max", "max 100000"}}),
            1.5);
}

TEST(CpuQuota, IsReadFromVersionOneWhereOnlyTheContainersGroupIsMounted) {
  EXPECT_EQ(quota_with("5:cpuset:/other\n4:cpu,cpuacct:/docker/a\n0::/",
                       {{"cpu/cpu.cfs_quota_us", "50000"},
                        {"cpu/cpu.cfs_period_us", "100000"},
                        {"cpu/other/cpu.cfs_quota_us", "1"},
                        {"cpu/other/cpu.cfs_period_us", "100000"}}),
            0.5);
}

TEST(MemoryQuota, IsTheTightestOfEitherVersion) {
  EXPECT_EQ(quota_with("0::/pod/task", {{"pod/memory.max", "4096"}, {"pod/task/memory.max", "max"}},
                       memory_quota),
            4096);
  EXPECT_EQ(
      quota_with("4:memory:/docker/a", {{"memory/memory.limit_in_bytes", "8192"}}, memory_quota),
      8192);
  EXPECT_TRUE(std::isinf(quota_with("0::/", {{"memory.max", "max"}}, memory_quota)));
}

TEST(CpuQuota, IsInfiniteWhereNoneIsSet) {
  EXPECT_TRUE(std::isinf(quota_with("", {})));
  EXPECT_TRUE(std::isinf(quota_with(
      "4:cpu:/", {{"cpu/cpu.cfs_quota_us", "-1"}, {"cpu/cpu.cfs_period_us", "100000"}})));
}

class FewTags final : public Transport {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 1; }
  [[nodiscard]] int largest_tag() const override { return 3 * kTagsPerSet; }

  // One rank sends nothing.
  Request send(int /*peer*/, int /*tag*/, std::span<const std::byte> /*message*/) override {
    std::abort();
  }
  Request receive(int /*peer*/, int /*tag*/, std::span<std::byte> /*message*/) override {
    std::abort();
  }
  bool test(Request /*request*/) override { std::abort(); }
  void cancel(Request /*request*/) noexcept override {}
  bool probe(int /*peer*/, int /*tag*/) override { return false; }
};

TEST(ProcessSets, BeyondTheTransportsTagsAreRefusedByName) {
  Job job = one_host(1);
  job.before_start = [](GroupContext& group) { group.transport = std::make_shared<FewTags>(); };
  job.run([](Communicator& communicator) {
    for (int set = 0; set < 2; ++set) communicator.subset({0}).barrier();
    EXPECT_THAT(message_of<Error>([&] { communicator.subset({0}); }),
                testing::HasSubstr("has tags for 2 process sets"));
  });
}

}  // namespace
}  // namespace ringfuse::test
