#include "core/settings.h"

#include <gmock/gmock.h>

#include <map>

#include "support/job.h"

namespace ringfuse::test {
namespace {

Settings read(const std::map<std::string, std::string>& variables) {
  return read_settings([&](const char* name) {
    const auto found = variables.find(name);
    return found == variables.end() ? nullptr : found->second.c_str();
  });
}

TEST(Settings, TakeEitherPrefixAndPreferRingfuses) {
  EXPECT_EQ(read({}).fusion_threshold, 134217728U);
  EXPECT_EQ(read({{"HOROVOD_FUSION_THRESHOLD", "0"}}).fusion_threshold, 0U);
  EXPECT_EQ(read({{"HOROVOD_FUSION_THRESHOLD", "1"}, {"RINGFUSE_FUSION_THRESHOLD", "2"}})
                .fusion_threshold,
            2U);
  EXPECT_EQ(read({{"HOROVOD_TIMELINE", "a.json"}, {"RINGFUSE_TIMELINE", ""}}).timeline, "a.json");
}

TEST(Settings, ForgiveCaseAndStraySpace) {
  const Settings settings = read({{"RINGFUSE_ALGORITHM", " Ring\r"},
                                  {"HOROVOD_LOG_LEVEL", "DEBUG"},
                                  {"HOROVOD_TIMELINE", "DYNAMIC"},
                                  {"HOROVOD_TIMELINE_MARK_CYCLES", "2 "}});
  EXPECT_TRUE(settings.force_ring);
  EXPECT_EQ(settings.log_level, LogLevel::kDebug);
  EXPECT_EQ(settings.timeline, "");
  EXPECT_TRUE(settings.timeline_mark_cycles);
}

TEST(Settings, StallTimesAreSecondsAndAWarningTakesAtLeastOne) {
  using std::chrono::seconds;
  EXPECT_EQ(read({}).stall_warning, seconds(60));
  EXPECT_EQ(read({}).stall_shutdown, seconds(0));
  EXPECT_EQ(read({}).gpu_timeout, seconds(600));
  EXPECT_EQ(read({{"RINGFUSE_GPU_TIMEOUT_SECONDS", "0"}}).gpu_timeout, seconds(0));
  const Settings settings = read({{"HOROVOD_STALL_CHECK_TIME_SECONDS", "0"},
                                  {"RINGFUSE_STALL_SHUTDOWN_TIME_SECONDS", "240"},
                                  {"HOROVOD_STALL_CHECK_DISABLE", "1"}});
  EXPECT_EQ(settings.stall_warning, seconds(1));
  EXPECT_EQ(settings.stall_shutdown, seconds(240));
  EXPECT_TRUE(settings.stall_check_disable);
}

TEST(Settings, FailureRecordsGoToTheHomeUnlessTheyAreOff) {
  EXPECT_EQ(read({{"HOME", "/h"}}).failure_records, "/h/.ringfuse/failures");
  EXPECT_EQ(read({{"HOME", "/h"}, {"RINGFUSE_HOME", "~/r"}}).failure_records, "/h/r/failures");
  EXPECT_EQ(read({{"RINGFUSE_HOME", "/r"}}).failure_records, "/r/failures");
  EXPECT_EQ(read({{"HOME", "/h"}, {"RINGFUSE_FAILURE_RECORDS", "0"}}).failure_records, "");
  EXPECT_EQ(read({}).failure_records, "");
}

TEST(Settings, ABadValueNamesTheVariableAndWhatItMayBe) {
  const std::vector<std::array<std::string, 3>> cases{
      {"HOROVOD_FUSION_THRESHOLD", "64MB", "a whole number of bytes"},
      {"RINGFUSE_FUSION_THRESHOLD", "-1", "a whole number of bytes"},
      {"RINGFUSE_FUSION_THRESHOLD", "99999999999999999999", "a whole number of bytes"},
      {"RINGFUSE_ALGORITHM", "tree", "auto or ring"},
      {"RINGFUSE_TIMELINE_MAX_BYTES", "10", "a whole number of bytes, 4096 or more"},
      {"HOROVOD_STALL_CHECK_TIME_SECONDS", "-5", "a whole number of seconds"},
      {"HOROVOD_LOG_LEVEL", "loud", "trace, debug, info"},
      {"HOROVOD_MPI_THREADS_DISABLE", "yes", "an integer"}};
  for (const auto& bad : cases) {
    EXPECT_THAT(message_of<std::invalid_argument>([&] {
                  read({{bad[0], bad[1]}});
                }),
                testing::StartsWith(cat(bad[0], " is '", bad[1], "', but it must be ", bad[2])));
  }
}

}  // namespace
}  // namespace ringfuse::test
