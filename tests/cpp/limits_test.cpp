#include <gmock/gmock.h>
#include <unistd.h>

#include <cmath>
#include <fstream>

#include "core/os/cgroup.h"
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

// A transport with tags for two process sets.
class FewTags final : public Transport {
 public:
  explicit FewTags(std::shared_ptr<Transport> whole) : whole_(std::move(whole)) {}

  [[nodiscard]] int rank() const override { return whole_->rank(); }
  [[nodiscard]] int size() const override { return whole_->size(); }
  [[nodiscard]] int largest_tag() const override { return 3 * kTagsPerSet; }

  Request send(int peer, int tag, std::span<const std::byte> message) override {
    EXPECT_LE(tag, largest_tag());
    return whole_->send(peer, tag, message);
  }
  Request receive(int peer, int tag, std::span<std::byte> message) override {
    return whole_->receive(peer, tag, message);
  }
  bool test(Request request) override { return whole_->test(request); }
  void cancel(Request request) noexcept override { whole_->cancel(request); }
  bool probe(int peer, int tag) override { return whole_->probe(peer, tag); }

 private:
  std::shared_ptr<Transport> whole_;
};

Job with_few_tags(Job job) {
  job.before_start = [](GroupContext& group) {
    group.transport = std::make_shared<FewTags>(group.transport);
  };
  return job;
}

TEST(ProcessSets, BeyondTheTransportsTagsAreRefusedByName) {
  with_few_tags(one_host(1)).run([](Communicator& communicator) {
    const std::array held{communicator.subset({0}), communicator.subset({0})};
    EXPECT_THAT(message_of<Error>([&] { std::ignore = communicator.subset({0}); }),
                testing::HasSubstr("has tags for 2 process sets at a time"));
  });
}

TEST(ProcessSets, TakeTheTagsOfRemovedOnesAndNotThoseInUse) {
  with_few_tags(host_each(3)).run([](Communicator& communicator) {
    Communicator kept = communicator.subset({0, 1, 2});
    for (int turn = 0; turn < 12; ++turn) {
      const int left_out = turn % 3;
      if (communicator.rank() != left_out) {
        Communicator pair = communicator.subset({(turn + 1) % 3, (turn + 2) % 3});
        EXPECT_EQ(sum_of(pair, 10 * turn + communicator.rank()), 20 * turn + 3 - left_out);
        communicator.barrier();  // Neither leaves while the other is in the sum.
      } else {
        communicator.barrier();
      }
      EXPECT_EQ(sum_of(kept, turn), 3 * turn);
    }
  });
}

TEST(ProcessSets, DoNotTakeTagsOnWhichAMessageWasNeverReceived) {
  with_few_tags(host_each(2)).run([](Communicator& communicator) {
    for (int turn = 0; turn < 5; ++turn) {
      Communicator pair = communicator.subset({0, 1});
      std::vector value{turn};
      const TensorView on_host = TensorView::of(value.data(), 1);  // A GPU's send would wait.
      if (pair.rank() == 0) {
        pair.send(on_host, 1);
      } else if (turn > 0) {
        value[0] = -1;
        pair.recv(on_host, 0);
        EXPECT_EQ(value[0], turn);
      }
      communicator.barrier();
    }
  });
}

}  // namespace
}  // namespace ringfuse::test
