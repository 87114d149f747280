#include <gmock/gmock.h>

#include <latch>
#include <thread>

#include "control/control_plane.h"
#include "control/local_socket.h"
#include "control/tcp_socket.h"
#include "core/bytes.h"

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

TEST(Sockets, OnlyAnExpectedRankWithTheSecretIsAdmitted) {
  const Secret secret = make_secret();
  const Secret welcome = make_secret();
  TcpEndpoint endpoint{};
  const FileDescriptor listener = listen_on_tcp(true, endpoint);
  const std::jthread callers([&] {
    EXPECT_FALSE(call_over_tcp(endpoint, true, make_secret(), 1, welcome, soon()));
    EXPECT_FALSE(call_over_tcp(endpoint, true, secret, 7, welcome, soon()));
    EXPECT_FALSE(call_over_tcp(endpoint, true, secret, 1, make_secret(), soon()));
    EXPECT_TRUE(call_over_tcp(endpoint, true, secret, 2, welcome, soon()));
  });
  EXPECT_THAT(admit(listener, secret, std::vector{1, 2}, soon(), bytes_of(welcome)),
              testing::ElementsAre(testing::Key(1), testing::Key(2)));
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
  const ControlPlane near(1, std::move(near_links), near_health, [&] { heard.count_down(); });
  const ControlPlane far(2, std::move(far_links), far_health, [&] { heard.count_down(); });

  dying_end = FileDescriptor();
  heard.wait();
  EXPECT_TRUE(far_health.failed());
  EXPECT_THAT(far_health.reason(), testing::HasSubstr("rank 0 died"));
}

}  // namespace
}  // namespace ringfuse::test
