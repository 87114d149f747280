// A late rank here comes when the report has, so no test depends on how long that takes.
#include <gmock/gmock.h>

#include <latch>

#include "core/text.h"
#include "diagnostics/pending_ops.h"
#include "diagnostics/stalls.h"
#include "support/captured_log.h"
#include "support/job.h"

namespace ringfuse::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

constexpr Duration kPatience = 20ms;

Job impatient(Job job) {
  job.settings.stall_warning = kPatience;
  return job;
}

class StallReport : public testing::TestWithParam<Job> {
 protected:
  static Job job() { return impatient(GetParam()); }

  CapturedLog log_;
};

TEST_P(StallReport, NamesARankThatIsOutsideTheLibraryAndFailsNothing) {
  for (const int late : {0, 1, 4}) {
    const std::string name = cat("x", late);
    job().run([&](Communicator& communicator) {
      if (communicator.rank() == late) {
        log_.await(cat("Missing ranks:\n", late, ": [allreduce.", name, "]\n"), 2);
      }
      EXPECT_EQ(sum_of(communicator, 1, name), 5);
    });
  }
  EXPECT_EQ(log_.count("ringfuse: rank 0: warning: stall: "), log_.count("Missing ranks:"));
}

TEST_P(StallReport, ShowsBothSidesWhenNamesDiffer) {
  job().run([&](Communicator& communicator) {
    const bool odd = communicator.rank() % 2 == 1;
    std::vector<int> value{1};
    const Handle handle = communicator.allreduce_async(
        view(value), view(value), {.name = odd ? "odd" : "even", .op = ReduceOp::kSum});
    handle.poll();
    log_.await(
        "Missing ranks:\n0: [allreduce.odd]\n1: [allreduce.even]\n2: [allreduce.odd]\n"
        "3: [allreduce.even]\n4: [allreduce.odd]\n");
    EXPECT_EQ(sum_of(communicator, 1, odd ? "even" : "odd"), 5);
    handle.wait();
  });
}

TEST_P(StallReport, OfWorkThatOneRankSubmittedAndNeverWaitedFor) {
  job().run([&](Communicator& communicator) {
    const auto await_report = [&] {
      log_.await("0: [barrier.noname.0]\n1: [barrier.noname.0]\n2: [barrier.noname.0]\n3: [");
    };
    if (communicator.rank() != 4) await_report();
    const Handle handle = communicator.barrier_async();
    await_report();
    handle.wait();
  });
}

TEST_P(StallReport, InASubsetComesFromItsFirstRankWithTheJobsNumbers) {
  job().run([&](Communicator& communicator) {
    if (communicator.rank() == 0 || communicator.rank() == 2) return;
    Communicator subset = communicator.subset({1, 3, 4});
    if (communicator.rank() == 4) log_.await("Missing ranks:\n4: [allreduce.x]\n");
    EXPECT_EQ(sum_of(subset, 1, "x"), 3);
  });
  EXPECT_THAT(log_.text(), HasSubstr("for rank 4, in the process set of ranks 1, 3-4."));
  EXPECT_EQ(log_.count("ringfuse: rank 1: warning: stall: "), log_.count("Missing ranks:"));
}

TEST_P(StallReport, BlamesNoRankThatHasJoined) {
  job().run([&](Communicator& communicator) {
    if (communicator.rank() == 3) log_.await("Missing ranks:\n3: [allreduce.x]\n");
    if (communicator.rank() % 2 == 1) {
      EXPECT_EQ(sum_of(communicator, 1, "x"), 2);
    }
    communicator.join();
  });
  EXPECT_EQ(log_.count("join."), 0);
}

TEST_P(StallReport, EndsTheJobAtTheShutdownTime) {
  Job strict = job();
  strict.settings.stall_shutdown = 3 * kPatience;
  std::latch started(5);
  std::latch others_failed(4);
  std::latch all_failed(5);
  strict.run([&](Communicator& communicator) {
    started.arrive_and_wait();
    if (communicator.rank() == 2) others_failed.wait();
    // Before the news reaches it, rank 2 could still finish "x" from what the others published.
    const std::string name = communicator.rank() == 2 ? "next" : "x";
    EXPECT_THAT(message_of<ShutdownError>([&] { sum_of(communicator, 1, name); }),
                testing::ContainsRegex("allreduce.x has waited [0-9]+ s for ranks? .*, and "
                                       "STALL_SHUTDOWN_TIME_SECONDS ends the job"));
    if (communicator.rank() != 2) others_failed.count_down();
    all_failed.arrive_and_wait();
  });
  EXPECT_EQ(log_.count("ringfuse: rank 0: error: stall: "), 1);
  EXPECT_EQ(log_.count("\n2!: [allreduce.x]\n"), 1);
}

INSTANTIATE_TEST_SUITE_P(, StallReport,
                         testing::Values(one_host(5), host_each(5), Job{"abbcc"}, forced_ring(5)),
                         testing::PrintToStringParamName());

TEST(StallShutdown, IsIgnoredBelowTheWarningTime) {
  const CapturedLog log;
  Job job = impatient(one_host(2));
  job.settings.stall_shutdown = kPatience / 2;
  job.run([&](Communicator& communicator) {
    if (communicator.rank() == 1) log.await("1: [allreduce.x]", 2);
    EXPECT_EQ(sum_of(communicator, 1, "x"), 2);
  });
  EXPECT_EQ(log.count("STALL_SHUTDOWN_TIME_SECONDS is ignored"), 1);
}

// Runs `body` for as long as another job takes to report a stall three times.
void expect_no_report(
    const Job& job, const std::function<void(Communicator&, const std::function<void()>&)>& body) {
  const CapturedLog log;
  const auto linger = [&] { log.await("1: [allreduce.witness]", 3); };
  std::latch lingering(std::ptrdiff_t(job.hosts.size()));
  std::jthread witness([&] {
    lingering.wait();
    impatient(one_host(2)).run([&](Communicator& communicator) {
      if (communicator.rank() == 1) linger();
      sum_of(communicator, 1, "witness");
    });
  });
  job.run([&](Communicator& communicator) {
    lingering.count_down();
    body(communicator, linger);
  });
  witness.join();
  EXPECT_EQ(log.count("stall: "), log.count("stall: allreduce.witness"));
}

TEST(NoStallReport, WhenTheCheckIsOff) {
  Job job = impatient(one_host(2));
  job.settings.stall_check_disable = true;
  job.settings.stall_shutdown = kPatience;
  expect_no_report(job, [](Communicator& communicator, const auto& linger) {
    if (communicator.rank() == 1) linger();
    EXPECT_EQ(sum_of(communicator, 1), 2);
  });
}

TEST(NoStallReport, ForALongWaitInJoin) {
  expect_no_report(impatient({"aab"}), [](Communicator& communicator, const auto& linger) {
    if (communicator.rank() == 1) linger();
    communicator.join();
  });
}

// What ranks 2, 5 and 7 of a process set wait for, and for how long. The last may give no answer.
std::vector<Stall> stalls_of(const std::vector<std::pair<std::string, double>>& waits) {
  const std::vector members{2, 5, 7};
  std::vector<RankSnapshot> snapshots;
  for (const auto& [names, seconds] : waits) {
    RankSnapshot snapshot{.rank = members[snapshots.size()], .size = 8, .sets = {{members}}};
    for (const char name : names) snapshot.sets[0].waits.push_back({{name}, seconds});
    snapshots.push_back(RankSnapshot::from_json(snapshot.to_json()));
  }
  return find_stalls(snapshots);
}

TEST(Stalls, ListSixNamesARankAndNoneThatAreRecent) {
  EXPECT_EQ(list_missing_ranks(stalls_of({{"abcdefg", 60}, {"ah", 1}, {"", 0}}), 30, false),
            "Missing ranks:\n5: [b, c, d, e, f, g]\n7: [a, b, c, d, e, f, ...]");
}

TEST(Stalls, LeaveOutWhatEveryRankHas) {
  const std::vector<Stall> stalls = stalls_of({{"a", 60}, {"a", 60}, {"a", 60}});
  EXPECT_TRUE(confirm_stalls(stalls, stalls).empty());
}

TEST(Stalls, BlameNoRankThatFinishedDuringAQuery) {
  const std::vector<Stall> stalls = confirm_stalls(stalls_of({{"a", 60}, {"a", 60}, {"", 0}}),
                                                   stalls_of({{"ab", 60}, {"", 0}, {"", 0}}));
  EXPECT_EQ(list_missing_ranks(stalls, 0, true), "Missing ranks:\n7!: [a]");
}

TEST(Stalls, CountARankThatGaveNoAnswerAsMissing) {
  EXPECT_EQ(headline_of(stalls_of({{"a", 60}, {"a", 61}}).at(0)), "a has waited 61 s for rank 7");
}

TEST(PendingOps, HoldsWhatWaitsAndAsksForAWatcherOnce) {
  std::mutex guard;
  PendingOps pending(guard);
  std::array<Operation, 4> operations;
  for (std::size_t i = 0; i < operations.size(); ++i) {
    operations[i].number = i;
    EXPECT_EQ(pending.add(operations[i]), i == 0);
  }
  pending.remove(operations[0]);
  pending.remove(operations[3]);
  operations[1].agreed = true;
  using Wait = RankSnapshot::Wait;
  EXPECT_THAT(pending.snapshot().waits,
              testing::UnorderedElementsAre(testing::Field(&Wait::transferring, true),
                                            testing::Field(&Wait::operation, "barrier.noname.2")));
  EXPECT_TRUE(pending.longest_wait());
  pending.remove(operations[2]);
  EXPECT_FALSE(pending.longest_wait());
  EXPECT_TRUE(pending.add(operations[0]));
}

}  // namespace
}  // namespace ringfuse::test
