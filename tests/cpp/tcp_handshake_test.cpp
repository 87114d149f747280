#include "net/tcp_handshake.h"

#include <gmock/gmock.h>
#include <netinet/in.h>
#include <poll.h>

#include <numeric>
#include <random>
#include <thread>

#include "core/bytes.h"
#include "net/tcp_socket.h"
#include "support/soon.h"

namespace ringfuse::test {
namespace {

using testing::ElementsAre;
using testing::Key;

constexpr std::size_t kClaimBytes = 40;

FileDescriptor connect_plainly(const TcpEndpoint& endpoint) {
  FileDescriptor caller(socket(AF_INET, SOCK_STREAM, 0));
  const sockaddr_in address{AF_INET, std::uint16_t(endpoint.port), {htonl(INADDR_LOOPBACK)}, {}};
  EXPECT_EQ(connect(caller.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
  return caller;
}

// Whether the callee answers `claim` with more than its challenge.
bool is_answered(const TcpEndpoint& endpoint, std::span<const std::byte> claim) {
  const FileDescriptor caller = connect_plainly(endpoint);
  send_all(caller, claim);
  shutdown(caller.get(), SHUT_WR);
  std::array<std::byte, sizeof(Secret) + 1> answer{};
  return receive_all(caller, answer, soon());
}

// The expected values are those of `openssl mac SIPHASH`.
TEST(Secrets, SigningIsSipHash) {
  std::array<unsigned char, 48> counting{};
  std::iota(counting.begin(), counting.end(), 0);
  const Secret key{0x0706050403020100, 0x0f0e0d0c0b0a0908};
  const std::span message = bytes_of(counting);
  EXPECT_THAT(sign(key, {}), ElementsAre(0xe6a825ba047f81a3, 0x930255c71472f66d));
  EXPECT_THAT(sign(key, message.first(15)), ElementsAre(0x11a8b03399e99354, 0xd9c3cf970fec087e));
  EXPECT_THAT(sign(key, message), ElementsAre(0xcf82f749f5aee5f7, 0x169b2608a6559037));
}

TEST(TcpHandshake, OnlyAnExpectedRankWithTheSecretIsAdmitted) {
  const Secret secret = make_secret();
  TcpEndpoint endpoint{};
  const FileDescriptor listener = listen_on_tcp(true, endpoint);
  const std::jthread callers([&] {
    std::vector<FileDescriptor> silent;
    for (int i = 0; i < 100; ++i) silent.push_back(connect_plainly(endpoint));
    std::mt19937 random(1);
    for (int i = 0; i < 300; ++i) {
      std::vector<std::byte> noise(random() % (2 * kClaimBytes));
      for (std::byte& byte : noise) byte = std::byte(random());
      EXPECT_FALSE(is_answered(endpoint, noise));
    }
    EXPECT_FALSE(call_over_tcp(endpoint, true, make_secret(), 1, soon()));
    EXPECT_FALSE(call_over_tcp(endpoint, true, secret, 7, soon()));
    EXPECT_TRUE(call_over_tcp(endpoint, true, secret, 2, soon()));
    EXPECT_TRUE(call_over_tcp(endpoint, true, secret, 1, soon()));
  });
  EXPECT_THAT(admit_over_tcp(listener, secret, std::vector{1, 2}, soon()),
              ElementsAre(Key(1), Key(2)));
}

TEST(TcpHandshake, ACalleeWithoutTheSecretIsRefusedAndCannotReuseTheProof) {
  const Secret secret = make_secret();
  TcpEndpoint wrong{};
  TcpEndpoint right{};
  const FileDescriptor wrong_listener = listen_on_tcp(true, wrong);
  const FileDescriptor right_listener = listen_on_tcp(true, right);
  const std::jthread impostor([&] {
    wait_for_socket(wrong_listener, POLLIN, soon());
    const FileDescriptor caller(accept(wrong_listener.get(), nullptr, nullptr));
    std::array<std::byte, kClaimBytes> claim{};
    send_all(caller, bytes_of(make_secret()));
    EXPECT_TRUE(receive_all(caller, claim, soon()));
    send_all(caller, std::span(claim).last(sizeof(Secret)));
    EXPECT_FALSE(is_answered(right, claim));
    EXPECT_TRUE(call_over_tcp(right, true, secret, 1, soon()));
  });
  EXPECT_FALSE(call_over_tcp(wrong, true, secret, 1, soon()));
  EXPECT_THAT(admit_over_tcp(right_listener, secret, std::vector{1}, soon()), ElementsAre(Key(1)));
}

}  // namespace
}  // namespace ringfuse::test
