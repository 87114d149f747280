#include <gmock/gmock.h>

#include <deque>
#include <latch>
#include <semaphore>

#include "control/control_plane.h"
#include "control/tree_query.h"
#include "net/local_socket.h"
#include "support/soon.h"

namespace ringfuse::test {
namespace {

std::pair<FileDescriptor, FileDescriptor> connected_pair() {
  const Secret address = make_secret();
  const FileDescriptor listener = listen_locally(address);
  FileDescriptor caller = connect_locally(address);
  greet(caller, address, 1);
  return {std::move(caller), std::move(admit(listener, address, std::vector{1}, soon()).at(1))};
}

TEST(LocalSockets, OnlyAnExpectedRankWithTheSecretIsAdmitted) {
  const Secret secret = make_secret();
  const FileDescriptor listener = listen_locally(secret);
  greet(connect_locally(secret), make_secret(), 1);
  greet(connect_locally(secret), secret, 7);
  greet(connect_locally(secret), secret, 2);
  EXPECT_THAT(admit(listener, secret, std::vector{1, 2}, Clock::now() + std::chrono::seconds(1)),
              testing::ElementsAre(testing::Key(2)));
}

TEST(ControlPlane, NewsOfADeathPassesDownTheTree) {
  auto [dying_end, near_end] = connected_pair();
  auto [inner_end, far_end] = connected_pair();
  Links near_links;
  near_links[0] = std::move(near_end);
  near_links[2] = std::move(inner_end);
  Links far_links;
  far_links[1] = std::move(far_end);
  Health near_health;
  Health far_health;
  std::latch heard(2);
  const std::vector job_ranks{4, 5, 6};
  const auto on_news = [&] { heard.count_down(); };
  ControlThread thread;
  const ControlPlane near(thread, 1, job_ranks, std::move(near_links), near_health, on_news);
  const ControlPlane far(thread, 2, job_ranks, std::move(far_links), far_health, on_news);

  dying_end = FileDescriptor();
  heard.wait();
  EXPECT_TRUE(far_health.failed());
  EXPECT_THAT(far_health.reason(), testing::HasSubstr("rank 4 died"));
}

TEST(ControlPlane, ARankThatComesWakesTheOthersOnceIfAnyDozes) {
  std::array<Links, 3> links;
  std::tie(links[0][1], links[1][0]) = connected_pair();
  std::tie(links[0][2], links[2][0]) = connected_pair();
  std::array<Health, 3> health;
  std::array<std::atomic<int>, 3> wake_ups{};
  std::counting_semaphore<> mails(0);
  const std::vector job_ranks{0, 1, 2};
  ControlThread thread;
  std::deque<ControlPlane> planes;
  for (int rank = 0; rank < 3; ++rank) {
    ControlPlane& plane =
        planes.emplace_back(thread, rank, job_ranks, std::move(links[rank]), health[rank], [] {});
    plane.receive_mail(Mailbox::kWakeUps, [&, rank](auto /*mail*/) { ++wake_ups[rank]; });
    plane.receive_mail(Mailbox::kStalls, [&](auto /*mail*/) { mails.release(); });
  }
  // Mail takes the same links, so it comes after what that rank has said.
  const auto hear_out = [&](int rank) {
    planes[rank].mail_all(Mailbox::kStalls, "");
    for (int others = 0; others < 2; ++others) ASSERT_TRUE(mails.try_acquire_until(soon()));
  };
  for (int times = 0; times < 2; ++times) {
    planes[2].wake_dozers();
    hear_out(2);
    EXPECT_THAT(wake_ups,
                testing::ElementsAre(testing::Eq(times), testing::Eq(times), testing::Eq(0)));
    planes[1].announce_dozing();
    hear_out(1);
    planes[2].wake_dozers();
  }
}

TEST(Heartbeats, ASilentRankIsNamedAndOneThatBeatsIsNot) {
  std::array<Links, 2> links;
  FileDescriptor silent_end;
  std::tie(links[0][1], links[1][0]) = connected_pair();
  std::tie(links[1][2], silent_end) = connected_pair();
  std::array<Health, 2> health;
  std::latch heard(2);
  const std::vector job_ranks{4, 5, 6};
  const auto on_news = [&] { heard.count_down(); };
  ControlThread thread(std::chrono::seconds(1));
  const ControlPlane root(thread, 0, job_ranks, std::move(links[0]), health[0], on_news);
  const ControlPlane inner(thread, 1, job_ranks, std::move(links[1]), health[1], on_news);
  heard.wait();
  for (const Health& each : health) {
    EXPECT_EQ(each.cause(),
              "rank 6 sent no heartbeat for 1 s: it is frozen, or cut off from rank 5");
  }
}

// Ranks 0 and 1 are linked, and rank 1 has a child, rank 2, that reads nothing.
class FrozenLeaf : public testing::Test {
 protected:
  FrozenLeaf() {
    std::array<Links, 2> links;
    std::tie(links[0][1], links[1][0]) = connected_pair();
    std::tie(links[1][2], frozen_end_) = connected_pair();
    for (const int rank : {0, 1}) {
      planes_[rank] =
          std::make_unique<ControlPlane>(thread_, rank, job_ranks_, std::move(links[rank]),
                                         health_[rank], [this] { heard_.release(); });
    }
  }

  // Far more than a socket holds.
  const std::string long_text_ = std::string(1 << 20, 'x') + "end";
  const std::vector<int> job_ranks_{0, 1, 2};
  std::array<Health, 2> health_;
  std::counting_semaphore<> heard_{0};
  ControlThread thread_;
  std::array<std::unique_ptr<ControlPlane>, 2> planes_;
  FileDescriptor frozen_end_;
};

TEST_F(FrozenLeaf, IsLeftOutOfAQueryWhoseOtherAnswersArriveWhole) {
  std::latch alerted(1);
  TreeQuery root(
      *planes_[0], Mailbox::kStalls, 0, 3, [] { return "own"; }, [&] { alerted.count_down(); });
  TreeQuery inner(
      *planes_[1], Mailbox::kStalls, 1, 3, [&] { return long_text_; }, nullptr);
  inner.alert();
  alerted.wait();
  TreeQuery::Answers answers(3);
  for (std::chrono::milliseconds limit(1); !answers[1]; limit *= 2) {
    answers = root.ask(Clock::now() + limit);
  }
  EXPECT_TRUE(answers == TreeQuery::Answers({"own", long_text_, std::nullopt}));
  root.cancel();
  EXPECT_EQ(root.ask(soon())[2], std::nullopt);
}

TEST_F(FrozenLeaf, ItsParentCanAskTheRoot) {
  const TreeQuery root(
      *planes_[0], Mailbox::kInspection, 0, 3, [] { return "root"; }, nullptr);
  TreeQuery inner(
      *planes_[1], Mailbox::kInspection, 1, 3, [] { return "own"; }, nullptr);
  TreeQuery::Answers answers(3);
  for (std::chrono::milliseconds limit(1); !answers[0]; limit *= 2) {
    answers = inner.ask(Clock::now() + limit);
  }
  EXPECT_TRUE(answers == TreeQuery::Answers({"root", "own", std::nullopt}));
}

TEST_F(FrozenLeaf, HoldsUpNoNews) {
  planes_[0]->mail_all(Mailbox::kStalls, long_text_);
  planes_[0]->announce_failure("the cable melted");
  heard_.acquire();
  heard_.acquire();
  EXPECT_EQ(health_[1].cause(), "rank 0 failed: the cable melted");
}

}  // namespace
}  // namespace ringfuse::test
