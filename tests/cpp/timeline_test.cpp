#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <thread>

#include "core/text.h"
#include "net/socket.h"
#include "support/job.h"
#include "timeline/trace_file.h"

namespace ringfuse::test {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

class Timeline : public testing::Test {
 protected:
  void SetUp() override { fs::create_directory(directory_); }
  void TearDown() override { fs::remove_all(directory_); }

  [[nodiscard]] json events() const { return json::parse(std::ifstream(path_)); }

  void expect_balanced_spans() const {
    std::map<std::pair<int, int>, int> depths;
    for (const json& event : events()) {
      int& depth = depths[{event["pid"], event["tid"]}];
      depth += event["ph"] == "B" ? 1 : event["ph"] == "E" ? -1 : 0;
      ASSERT_GE(depth, 0);
    }
    EXPECT_THAT(depths, testing::Each(testing::Pair(testing::_, 0)));
  }

  fs::path directory_ = fs::temp_directory_path() / cat("ringfuse-test-", make_secret()[0]);
  std::string path_ = directory_ / "trace.json";
};

TEST_F(Timeline, AnyBytesAreSafeInAName) {
  timeline::TraceFile file(path_, 1 << 20);
  file.write_header({});
  file.instant({1, "test", "\"\\\n\x01]\xff\xc3\xa9", Clock::now()});
  file.flush();
  EXPECT_EQ(events().back()["name"], "\"\\\n\x01]\xef\xbf\xbd\xc3\xa9");
}

TEST_F(Timeline, ACutTraceFitsItsSizeAndSaysSo) {
  for (std::uint64_t limit = 1000; limit < 3000; limit += 37) {
    timeline::TraceFile file(path_, limit);
    file.write_header({});
    for (int i = 0; i < 100; ++i) file.begin({i % 3, "test", "nested", Clock::now()});
    file.flush();
    ASSERT_LE(fs::file_size(path_), limit);
    ASSERT_EQ(events().back()["name"], "TIMELINE_CUT");
    expect_balanced_spans();
  }
}

TEST_F(Timeline, HoldsEveryRankAfterThreadsRecordedWhileItStartedAndStopped) {
  Job{"aab"}.run([&](Communicator& communicator) {
    {
      const std::jthread worker([&] {
        for (int step = 0; step < 50; ++step) {
          const Span span(communicator, "work");
          sum_of(communicator, 1, "background");
        }
      });
      for (int repeat = 0; repeat < 3; ++repeat) {
        communicator.stop_timeline();
        communicator.start_timeline(path_);
      }
    }
    sum_of(communicator, 1, "last");
  });
  std::set<int> ranks;
  for (const json& event : events()) {
    if (event["name"] == "ALLREDUCE" && event["args"]["name"] == "allreduce.last") {
      ranks.insert(int(event["pid"]));
    }
  }
  EXPECT_THAT(ranks, testing::ElementsAre(0, 1, 2));
  expect_balanced_spans();
  EXPECT_EQ(std::distance(fs::directory_iterator(directory_), {}), 1);
}

}  // namespace
}  // namespace ringfuse::test
