#include "diagnostics/diagnosis.h"

#include <gmock/gmock.h>

#include <filesystem>

#include "core/text.h"
#include "diagnostics/failure_record.h"
#include "diagnostics/flight_recorder.h"

namespace ringfuse::test {
namespace {

using namespace std::chrono_literals;

// Each rank has waited a minute for its operation, or for nothing if that is empty.
std::vector<RankSnapshot> waiting_for(const std::vector<std::string>& operations) {
  std::vector<RankSnapshot> snapshots(operations.size());
  for (std::size_t rank = 0; rank < snapshots.size(); ++rank) {
    snapshots[rank].rank = int(rank);
    snapshots[rank].size = int(snapshots.size());
    RankSnapshot::Set& set = snapshots[rank].sets.emplace_back();
    if (!operations[rank].empty()) set.waits.push_back({operations[rank], 60});
  }
  return snapshots;
}

TEST(Diagnosis, SpeaksFromTheSideOfTheMajority) {
  std::vector<RankSnapshot> snapshots =
      waiting_for({"barrier.noname.4", "allreduce.x", "allreduce.x"});
  snapshots[0].sets[0].recent = {"a.1", "a.2", "a.3", "a.4", "barrier.noname.4"};
  snapshots[1].sets[0].recent = {"a.4", "allreduce.x"};
  snapshots[1].place = "a.py:3 in f";
  EXPECT_EQ(diagnose(snapshots, 1s),
            "ranks 1 and 2 wait for allreduce `x`; rank 0 submitted unnamed barrier 4 instead. "
            "Rank 1 is at a.py:3 in f, and last submitted a.4, allreduce.x; "
            "rank 0 last submitted a.2, a.3, a.4, barrier.noname.4");
}

TEST(Diagnosis, IgnoresShortWaitsAndRanksThatHaveJoined) {
  std::vector<RankSnapshot> snapshots = waiting_for({"allreduce.x", "", ""});
  EXPECT_EQ(diagnose(snapshots, 61s), "no rank waits for another");
  snapshots[1].sets[0].joined = true;
  EXPECT_EQ(diagnose(snapshots, 1s), "rank 0 waits for allreduce `x`; rank 2 has not submitted it");
}

TEST(Diagnosis, FollowsAChainOfWaitsToItsEnd) {
  std::vector<RankSnapshot> snapshots = waiting_for({"allreduce.x", "allreduce.x", "", ""});
  snapshots[2].sets.push_back({.ranks = {2, 3}, .waits = {{"broadcast.y", 60}}});
  snapshots[3].sets[0].joined = true;
  snapshots[3].place = "a.py:3 in f";
  EXPECT_EQ(diagnose(snapshots, 1s),
            "rank 2 waits for broadcast `y` in the process set of ranks 2 and 3; rank 3 has not "
            "submitted it, and is busy at a.py:3 in f");
}

TEST(Diagnosis, BlamesOnlyTheSilentRankThatItCouldHaveHeard) {
  std::vector<RankSnapshot> snapshots = waiting_for({"allreduce.x", "", ""});
  snapshots[0].neighbours = {1};
  snapshots[0].sets[0].waits[0].transferring = true;
  EXPECT_EQ(diagnose(std::span(snapshots).first(1), 1s),
            "rank 0 is in the transfer of allreduce `x`; rank 1 does not answer, so it is frozen "
            "or cut off; rank 2 can be asked only through a rank that does not answer");
}

TEST(Diagnosis, DrawsNoConclusionFromRanksThatDifferedForAMoment) {
  std::vector<RankSnapshot> snapshots = waiting_for({"allreduce.x", "allreduce.y", ""});
  for (const int rank : {0, 1}) snapshots[rank].sets[0].waits[0].seconds = 0;
  snapshots[0].ending = "rank 2 died";
  EXPECT_EQ(diagnose_ending(std::span(snapshots).first(2)),
            "rank 2 died. At that moment: rank 0 waits for allreduce `x`; rank 1 submitted `y` "
            "instead; rank 2 sent no state");
}

TEST(FlightRecorder, KeepsTheLatestAndCutsLongNames) {
  FlightRecorder recorder;
  for (int number = 0; number < 1000; ++number) recorder.record({Kind::kBarrier}, number, "");
  recorder.record({Kind::kAllreduce}, 0, std::string(99, 'x'));
  const std::vector<std::string> labels = recorder.labels();
  EXPECT_EQ(recorder.count(), 1001);
  ASSERT_EQ(labels.size(), 128);
  EXPECT_EQ(labels.front(), "barrier.noname.873");
  EXPECT_EQ(labels.back(), cat("allreduce.", std::string(52, 'x'), "..."));
}

TEST(FailureRecords, TheLatestFiftyStayAndSoDoesWhatIsNoRecord) {
  namespace fs = std::filesystem;
  std::string folder = testing::TempDir() + "records-XXXXXX";
  ASSERT_NE(mkdtemp(folder.data()), nullptr);
  fs::create_directory(folder + "/0 notes");
  RankSnapshot snapshot;
  for (int job = 10; job < 70; ++job) {
    snapshot.job = cat("20300101-1200", job, "-0123abcd");
    save_failure_record(folder, snapshot);
  }
  EXPECT_TRUE(fs::exists(folder + "/0 notes"));
  EXPECT_FALSE(fs::exists(folder + "/20300101-120019-0123abcd"));
  EXPECT_TRUE(fs::exists(folder + "/20300101-120020-0123abcd/rank-0.json"));
  fs::remove_all(folder);
}

}  // namespace
}  // namespace ringfuse::test
