#include "transport/tcp_transport.h"

#include <gmock/gmock.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <barrier>
#include <future>
#include <limits>
#include <random>
#include <thread>

#include "net/tcp_handshake.h"
#include "net/tcp_socket.h"
#include "shm/doorbell.h"
#include "support/job.h"
#include "transport/tcp_rendezvous.h"

namespace ringfuse::test {
namespace {

using Bytes = std::vector<std::byte>;
using testing::HasSubstr;

constexpr std::size_t kMoreThanSocketsHold = std::size_t{24} << 20;

Bytes pattern(std::size_t size, std::size_t seed) {
  Bytes bytes(size);
  std::minstd_rand random(seed + 1);
  for (std::size_t i = 0; i < size; i += 1 + size / 4096) bytes[i] = std::byte(random());
  return bytes;
}

void finish(Transport& transport, Transport::Request request) {
  try {
    while (!transport.test(request)) std::this_thread::yield();
  } catch (const Error&) {
    transport.cancel(request);
    throw;
  }
}

Bytes take(Transport& transport, int peer, int tag, std::size_t size) {
  Bytes message(size);
  finish(transport, transport.receive(peer, tag, message));
  return message;
}

// For each rank, its socket to each other rank.
std::vector<std::map<int, FileDescriptor>> mesh(int size) {
  const TimePoint deadline = Clock::now() + std::chrono::seconds(30);
  std::vector<std::map<int, FileDescriptor>> sockets(size);
  for (int callee = 0; callee < size; ++callee) {
    TcpEndpoint endpoint{};
    const FileDescriptor listener = listen_on_tcp(true, endpoint);
    for (int caller = callee + 1; caller < size; ++caller) {
      const std::jthread calling(
          [&] { sockets[caller][callee] = call_over_tcp(endpoint, true, {}, caller, deadline); });
      sockets[callee].merge(admit_over_tcp(listener, {}, std::vector{caller}, deadline));
    }
  }
  return sockets;
}

std::vector<std::unique_ptr<Transport>> impatient_transports(int size) {
  std::vector<std::unique_ptr<Transport>> transports;
  for (auto& sockets : mesh(size)) {
    transports.push_back(make_tcp_transport(int(transports.size()), std::move(sockets), {}));
  }
  return transports;
}

void exchange_with_all(Transport& transport, int tag) {
  const std::array<std::size_t, 6> sizes{1, 0, 4085, 1 << 20, 70'000, 12};
  const auto message = [&](int from, int to, std::size_t size) {
    return pattern(size, std::size_t(tag) + 100 * from + 10 * to + size);
  };
  std::vector<Bytes> outgoing;
  std::vector<Transport::Request> sends;
  for (int peer = 0; peer < transport.size(); ++peer) {
    for (const std::size_t size : sizes) {
      outgoing.push_back(message(transport.rank(), peer, size));
      sends.push_back(transport.send(peer, tag, outgoing.back()));
    }
  }
  for (int peer = 0; peer < transport.size(); ++peer) {
    for (const std::size_t size : sizes) {
      EXPECT_TRUE(take(transport, peer, tag, size) == message(peer, transport.rank(), size));
    }
  }
  for (const Transport::Request send : sends) finish(transport, send);
}

TEST(TcpTransport, FavorsLongMessagesUnlessASocketUsesBbr) {
  for (const std::string_view first : {"reno", "bbr"}) {
    std::map<int, FileDescriptor> sockets = std::move(mesh(3)[0]);
    for (const auto& [peer, socket] : sockets) {
      const std::string_view name = peer == 1 ? first : "reno";
      if (setsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, name.data(), name.size()) != 0) {
        GTEST_SKIP() << "the kernel does not offer " << name;
      }
    }
    EXPECT_EQ(make_tcp_transport(0, std::move(sockets), {})->favors_long_messages(),
              first == "reno");
  }
}

TEST(TcpTransport, RanksMeetAndTheirThreadsExchangeInOrderOnAnyTag) {
  constexpr int kRanks = 4;
  std::array<std::string, kRanks> board;
  std::barrier together(kRanks);
  std::vector<std::jthread> ranks;
  for (int rank = 0; rank < kRanks; ++rank) {
    ranks.emplace_back([&, rank] {
      const auto allgather = [&](const std::string& mine) {
        board[rank] = mine;
        together.arrive_and_wait();
        std::string all;
        for (const std::string& entry : board) all += entry;
        together.arrive_and_wait();
        return all;
      };
      const auto transport = open_tcp_transport({rank, kRanks, allgather}, {});
      const std::jthread other([&] { exchange_with_all(*transport, 0); });
      exchange_with_all(*transport, std::numeric_limits<int>::max());
    });
  }
}

TEST(TcpTransport, ReadingTheRendezvousIsNotEnoughWithoutTheSharedSecret) {
  // Rank 0's three records are there for any caller to read, and stand for rank 1's too.
  std::array<std::promise<std::string>, 3> posted;
  const std::array records{posted[0].get_future().share(), posted[1].get_future().share(),
                           posted[2].get_future().share()};
  const auto join = [&](int rank, const char* secret) {
    std::size_t step = 0;
    const auto allgather = [&](const std::string& mine) {
      if (rank == 0) posted[step].set_value(mine);
      const std::string record = records[step++].get();
      return record + record;
    };
    return open_tcp_transport({rank, 2, allgather}, {.secret = secret});
  };
  const std::jthread callee([&] { EXPECT_EQ(take(*join(0, "ours"), 1, 0, 4), pattern(4, 0)); });
  EXPECT_THAT(message_of<Error>([&] { join(1, ""); }), HasSubstr("or was refused"));
  const auto caller = join(1, "ours");
  finish(*caller, caller->send(0, 0, pattern(4, 0)));
}

TEST(TcpTransport, AProbeSeesOnlyWhatNobodyHasAskedFor) {
  const auto ends = impatient_transports(2);
  EXPECT_FALSE(ends[1]->probe(0, 5));
  for (const int tag : {4, 5}) finish(*ends[0], ends[0]->send(1, tag, pattern(9, tag)));
  while (!ends[1]->probe(0, 5)) std::this_thread::yield();
  EXPECT_EQ(take(*ends[1], 0, 5, 9), pattern(9, 5));
  EXPECT_FALSE(ends[1]->probe(0, 5));
  EXPECT_THAT(message_of<Error>([&] { take(*ends[1], 0, 4, 8); }),
              HasSubstr("rank 0 sent 9 bytes where 8 were expected"));
}

TEST(TcpTransport, AMessageMayBeShorterThanItsBuffer) {
  const auto transports = impatient_transports(2);
  const Bytes shorter = pattern(5000, 1);
  const Bytes next = pattern(3, 2);
  for (const Bytes* message : {&shorter, &next}) {
    finish(*transports[0], transports[0]->send(1, 0, *message));
  }
  Bytes wanted = shorter;
  wanted.resize(9000);
  EXPECT_TRUE(take(*transports[1], 0, 0, wanted.size()) == wanted);
  EXPECT_EQ(take(*transports[1], 0, 0, next.size()), next);
}

TEST(TcpTransport, AWaiterSleepsUntilItsMessageComes) {
  const auto transports = impatient_transports(2);
  Bytes message(4);
  const Transport::Request request = transports[1]->receive(0, 0, message);
  const std::jthread sender([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    finish(*transports[0], transports[0]->send(1, 0, pattern(4, 1)));
  });
  Doorbell bell;
  const Alarm::Set alarm(*transports[1]->alarm(), bell);
  int looks = 0;
  for (auto ticket = bell.ticket(); !transports[1]->test(request);
       ticket = bell.ticket(), ++looks) {
    bell.sleep(ticket);
  }
  EXPECT_EQ(message, pattern(4, 1));
  EXPECT_LE(looks, 3);
}

TEST(TcpTransport, CancelledRequestsFreeTheirBuffersAndKeepTheStreamInStep) {
  const auto ends = impatient_transports(2);
  {
    Bytes outgoing = pattern(kMoreThanSocketsHold, 1);
    Bytes incoming(outgoing.size());
    const auto begun = ends[0]->send(1, 1, outgoing);
    const auto queued = ends[0]->send(1, 2, outgoing);
    const auto receive = ends[1]->receive(0, 1, incoming);
    EXPECT_FALSE(ends[1]->test(receive));
    ends[1]->cancel(receive);
    ends[0]->cancel(queued);
    ends[0]->cancel(begun);
  }
  const std::jthread sender([&] { finish(*ends[0], ends[0]->send(1, 2, pattern(5, 2))); });
  EXPECT_EQ(take(*ends[1], 0, 2, 5), pattern(5, 2));
  EXPECT_TRUE(take(*ends[1], 0, 1, kMoreThanSocketsHold) == pattern(kMoreThanSocketsHold, 1));
}

TEST(TcpTransport, APeerThatClosesDeliversWhatItSentAndFailsNothingElse) {
  auto ends = impatient_transports(3);
  const Bytes parting = pattern(kMoreThanSocketsHold, 0);
  finish(*ends[0], ends[0]->send(2, 9, pattern(3, 0)));  // Never asked for.
  std::jthread leaver([&] {
    finish(*ends[2], ends[2]->send(0, 1, parting));
    ends[2].reset();
  });
  EXPECT_TRUE(take(*ends[0], 2, 1, parting.size()) == parting);
  leaver.join();

  EXPECT_THAT(message_of<Error>([&] { take(*ends[0], 2, 1, 1); }), HasSubstr("rank 2 has gone"));
  EXPECT_THAT(message_of<Error>([&] { finish(*ends[1], ends[1]->send(2, 1, parting)); }),
              HasSubstr("rank 2 has gone"));
  EXPECT_FALSE(ends[0]->probe(2, 1));
  finish(*ends[1], ends[1]->send(0, 1, pattern(7, 1)));
  EXPECT_EQ(take(*ends[0], 1, 1, 7), pattern(7, 1));
}

TEST(TcpTransport, NoiseFromAPeerIsAnError) {
  for (int seed = 0; seed < 20; ++seed) {
    auto sockets = mesh(2);
    const auto transport = make_tcp_transport(0, std::move(sockets[0]));
    send_all(sockets[1][0], pattern(12 + 97 * seed, seed));
    EXPECT_THAT(message_of<Error>([&] { take(*transport, 1, 0, 8); }), HasSubstr("malformed"));
  }
}

}  // namespace
}  // namespace ringfuse::test
