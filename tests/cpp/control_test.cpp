#include <gmock/gmock.h>

#include <latch>

#include "control/control_plane.h"
#include "control/local_socket.h"

namespace ringfuse::test {
namespace {

TimePoint soon() { return Clock::now() + std::chrono::seconds(30); }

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
  const ControlPlane near(1, job_ranks, std::move(near_links), near_health, on_news);
  const ControlPlane far(2, job_ranks, std::move(far_links), far_health, on_news);

  dying_end = FileDescriptor();
  heard.wait();
  EXPECT_TRUE(far_health.failed());
  EXPECT_THAT(far_health.reason(), testing::HasSubstr("rank 4 died"));
}

}  // namespace
}  // namespace ringfuse::test
