// Sends and receives.
#include <gmock/gmock.h>

#include <latch>
#include <random>
#include <set>

#include "api/communicator_factory.h"
#include "core/text.h"
#include "support/captured_log.h"
#include "support/job.h"
#include "support/table.h"

namespace ringfuse::test {
namespace {

using namespace std::chrono_literals;
using testing::Each;
using testing::HasSubstr;

constexpr std::size_t kLong = 100'000;  // Its send waits for the receive.

Scalars marked(std::size_t count, int mark) {
  return generate(count, [&](std::size_t i) { return Scalar(i % 1009 * 64 + mark); });
}

class Messages : public testing::TestWithParam<Job> {};

TEST_P(Messages, OfEverySizeAndLayoutGoRoundARing) {
  GetParam().run([](Communicator& world) {
    const int me = world.rank();
    const int previous = (me + world.size() - 1) % world.size();
    for (const std::int64_t rows : {0, 1, 9, 2048, 2049, 140'000}) {
      for (const auto& [from, to] : {std::pair(Layout::kRowMajor, Layout::kRowMajor),
                                     {Layout::kColumnMajor, Layout::kRowMajor},
                                     {Layout::kRowMajor, Layout::kColumnMajor}}) {
        if (rows > 2049 && from != to && device_under_test() != kHost) continue;  // Slow there.
        Table sent(DType::kInt32, rows, 2, marked(2 * rows, me), from);
        Table received(DType::kInt32, rows, 2, {}, to);
        const Handle handle = world.send_async(sent.view(), (me + 1) % world.size());
        EXPECT_EQ(world.recv(received.view(), previous), previous);
        handle.wait();
        EXPECT_EQ(received.values(), marked(2 * rows, previous));
      }
    }
  });
}

// Each rank posts all its calls in an order of its own, but for that of each pair and tag.
TEST_P(Messages, PairByTagAndInOrderBesideCollectives) {
  struct Planned {
    int from, to, tag;
    std::size_t count;
  };
  const int size = int(GetParam().hosts.size());
  std::mt19937 random(7);
  std::vector<Planned> plan;
  while (plan.size() < 150) {
    const Planned next{int(random() % size), int(random() % size), int(random() % 3),
                       random() % 8 == 0 ? 5000 + random() % 9000 : random() % 40};
    if (next.from != next.to) plan.push_back(next);
  }
  GetParam().run([&](Communicator& world) {
    const int me = world.rank();
    std::vector<std::vector<int>> tensors(plan.size());
    std::vector<Handle> handles;
    for (int turn = 0; turn < 3; ++turn) {
      for (std::size_t i = 0; i < plan.size(); ++i) {
        const auto [from, to, tag, count] = plan[i];
        if (tag != (turn + me) % 3 || (from != me && to != me)) continue;
        tensors[i].assign(count, from == me ? int(i) : -1);
        handles.push_back(from == me ? world.send_async(view(tensors[i]), to, tag)
                                     : world.recv_async(view(tensors[i]), from, tag));
      }
      EXPECT_EQ(sum_of(world, 1), size);
    }
    for (const Handle& handle : handles) handle.wait();
    for (std::size_t i = 0; i < plan.size(); ++i) EXPECT_THAT(tensors[i], Each(int(i)));
  });
}

TEST_P(Messages, FromAnySourceSayWhoSentThem) {
  GetParam().run([](Communicator& world) {
    for (const std::size_t count : {std::size_t{3}, kLong}) {
      std::vector values(count, world.rank());
      std::set<int> senders;
      if (world.rank() != 1) world.send(view(values), 1, int(count));
      while (world.rank() == 1 && int(senders.size()) < world.size() - 1) {
        const int sender = world.recv_async(view(values), kAnySource, int(count)).source();
        EXPECT_THAT(values, Each(sender));
        ASSERT_TRUE(senders.insert(sender).second);
      }
    }
  });
}

TEST_P(Messages, MoveWhileTheirRankIsOutsideTheLibrary) {
  for (const int absent : {0, 2}) {
    std::latch arrived(1);
    GetParam().run([&](Communicator& world) {
      const int me = world.rank();
      if (me != 0 && me != 2) return world.barrier();
      // Strided, so that both sides have work to do.
      Table table(DType::kInt32, 40'000, 2, me == 0 ? marked(80'000, 5) : Scalars(),
                  Layout::kColumnMajor);
      const Handle handle =
          me == 0 ? world.send_async(table.view(), 2) : world.recv_async(table.view(), 0);
      if (me == absent) arrived.wait();
      handle.wait();
      if (me != absent) arrived.count_down();
      EXPECT_EQ(table.values(), marked(80'000, 5));
      world.barrier();
    });
  }
}

TEST_P(Messages, ThatDoNotFitAreAnErrorAndTheNextOneWorks) {
  GetParam().run([](Communicator& world) {
    std::vector<int> ints(kLong, 4);
    std::vector<float> floats(kLong, 1);
    std::vector<int> few{world.rank(), 0};
    const std::string wanted = "rank 0 sent 100000 of int32";
    if (world.rank() == 0) {
      EXPECT_THAT(message_of<MismatchError>([&] { world.send(view(ints), 2); }), HasSubstr(wanted));
      message_of<MismatchError>([&] { world.send(view(few), 2); });  // It may be gone by then.
      world.send(view(few), 2);
    } else if (world.rank() == 2) {
      EXPECT_THAT(message_of<MismatchError>([&] { world.recv(view(floats), 0); }),
                  testing::AllOf(HasSubstr(wanted), HasSubstr("2 expected 100000 of float32")));
      EXPECT_THAT(message_of<MismatchError>([&] { world.recv(view(ints), 0); }),
                  HasSubstr("recv.from_0.tag_0: Mismatched elements: rank 0 sent 2 of int32"));
      EXPECT_THAT(ints, Each(4));
      world.recv(view(few), 0);
      EXPECT_EQ(few[0], 0);
    }
    EXPECT_THAT(message_of<std::invalid_argument>([&] { world.send(view(few), 9); }),
                HasSubstr("invalid rank 9"));
    world.barrier();
  });
}

TEST_P(Messages, OfASubsetKeepTheJobsRanksAndTheirOwnTags) {
  GetParam().run([](Communicator& world) {
    if (world.rank() != 0 && world.rank() != 2) return world.barrier();
    Communicator pair = world.subset({0, 2});
    std::vector in_world{world.rank() + 10};
    std::vector in_pair{world.rank() + 20};
    if (world.rank() == 2) {
      const Handle first = world.send_async(view(in_world), 0);
      pair.send(view(in_pair), 0);
      first.wait();
    } else {
      EXPECT_EQ(pair.recv(view(in_pair), kAnySource), 2);
      world.recv(view(in_world), 2);
    }
    EXPECT_EQ(in_world[0], 12);
    EXPECT_EQ(in_pair[0], 22);
    world.barrier();
  });
}

TEST_P(Messages, GoOnBetweenOthersWhenARankHasLeft) {
  GetParam().run([](Communicator& world) {
    std::vector values(kLong, world.rank());
    world.barrier();
    if (world.rank() != 1 && world.rank() != 2) return;
    EXPECT_THROW(world.barrier(), ShutdownError);
    if (world.rank() == 1) return world.send(view(values), 2);
    world.recv(view(values), 1);
    EXPECT_THAT(values, Each(1));
  });
}

TEST_P(Messages, FailWhenTheJobDoes) {
  GetParam().run([](Communicator& world) {
    std::vector values(kLong, 0);
    const int next = (world.rank() + 1) % world.size();
    const Handle handle = world.rank() == 1 ? world.send_async(view(values), next)
                                            : world.recv_async(view(values), next, 1);
    try {
      world.barrier();
    } catch (const ShutdownError&) {  // NOLINT(bugprone-empty-catch): rank 0 was quicker
    }
    if (world.rank() == 0) CommunicatorFactory::abort(world, "the power is off");
    EXPECT_THAT(message_of<ShutdownError>([&] { handle.wait(); }), HasSubstr("the power is off"));
  });
}

INSTANTIATE_TEST_SUITE_P(, Messages, testing::Values(one_host(3), host_each(3), Job{"aabb"}),
                         [](const auto& test) { return name_of(test.param); });

TEST(MessageOfARankThatLeft, ComesIfItWasSentAndIsOtherwiseAnError) {
  for (const Job& job : {one_host(2), host_each(2)}) {
    job.run([](Communicator& world) {
      std::vector value{7 - world.rank()};
      if (world.rank() == 0) return world.send(view(value), 1);
      world.recv(view(value), 0);
      EXPECT_EQ(value[0], 7);
      EXPECT_THAT(message_of<ShutdownError>([&] { world.recv(view(value), kAnySource); }),
                  testing::AnyOf(HasSubstr("rank 0 called shutdown"), HasSubstr("0 has left")));
      EXPECT_THROW(world.send(view(value), 0), ShutdownError);
    });
  }
}

TEST(MessagesOfARankThatFailed, AllComeIfTheyWereSent) {
  one_host(2).run([](Communicator& world) {
    std::vector value{0};
    if (world.rank() == 0) {
      for (value[0] = 1; value[0] <= 3; ++value[0]) world.send(view(value), 1);
      return CommunicatorFactory::abort(world, "the power is off");
    }
    EXPECT_THROW(world.barrier(), ShutdownError);
    for (const int sent : {1, 2, 3}) {
      world.recv(view(value), 0);
      EXPECT_EQ(value[0], sent);
    }
    EXPECT_THROW(world.recv(view(value), 0), ShutdownError);
  });
}

TEST(MessageThatWaits, IsNamedInAStallReportWithItsPeerAlone) {
  const CapturedLog log;
  Job job{"aab"};
  job.settings.stall_warning = 20ms;
  job.run([&](Communicator& world) {
    std::vector value{world.rank()};
    if (world.rank() == 1) {
      world.recv(view(value), 2, 5);
    } else {
      log.await("rank 1 waits for recv `from_2.tag_5`; rank 2 has not submitted it");
      log.await("Missing ranks:\n2: [recv.from_2.tag_5]\n");
      if (world.rank() == 2) world.send(view(value), 1, 5);
    }
    world.barrier();
  });
}

TEST(Timeout, EndsItsOwnCommunicatorAndSaysWhoWasLate) {
  for (const bool receives : {false, true}) {
    std::latch gave_up(1);
    Job{"aab"}.run([&](Communicator& world) {
      Communicator all = world.subset({0, 1, 2});
      std::vector value{1};
      if (world.rank() == 0) {
        all.set_timeout(100ms);
        const std::string message = message_of<ShutdownError>(
            [&] { receives ? all.recv(view(value), 2) : sum_of(all, 1, "x"); });
        EXPECT_THAT(message, HasSubstr("rank 0 gave up at its timeout of 0.1 s: rank 0 waits for"));
        EXPECT_THAT(message, HasSubstr(receives ? "rank 2 has not" : "ranks 1 and 2 have not"));
        gave_up.count_down();
      } else {
        gave_up.wait();
        EXPECT_THAT(message_of<ShutdownError>([&] { all.barrier(); }), HasSubstr("gave up"));
      }
      EXPECT_EQ(sum_of(world, 1), 3);
    });
  }
}

}  // namespace
}  // namespace ringfuse::test
