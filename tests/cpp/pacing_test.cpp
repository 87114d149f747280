// What depends on the link and on timing between hosts, and that no result does.
#include "collectives/network/pacing.h"

#include <gmock/gmock.h>

#include <cmath>

#include "benchmarks/native/counting_transport.h"
#include "collectives/network/link_meter.h"
#include "support/hooked_transport.h"
#include "support/table.h"
#include "support/trace.h"
#include "transport/subset_transport.h"

namespace ringfuse::test {
namespace {

// Their sum rounds differently in each order.
Scalars inexact_on(int rank, std::size_t count) {
  return generate(count, [&](std::size_t i) { return 100 * std::sin(Scalar(i * 17 + rank)); });
}

TEST(Pacing, KeepsALongLinkFull) {
  for (const double rate : {1.0, 25.0, 125.0, 1250.0, 1e5}) {
    for (const double delay : {1.0, 50.0, 1e3, 2e4, 1e7}) {
      for (const int hosts : {2, 3, 8, 32}) {
        for (const bool favors_long_messages : {false, true}) {
          const Pacing pacing = pacing_for({rate, delay, favors_long_messages}, hosts);
          EXPECT_LE(pacing.lanes, kMostLanes);
          // As far as the lanes' memory allows, in a ring too.
          EXPECT_GE(double(pacing.message_for(hosts) * pacing.lanes),
                    std::min(2 * rate * delay, 32e6 / hosts))
              << rate << ' ' << delay << ' ' << hosts;
        }
      }
    }
  }
}

TEST(Pacing, SendsLongMessagesOnlyOnAFastLinkThatFavorsThem) {
  EXPECT_GT(pacing_for({3000, 20, true}, 2).message_bytes, 64 << 10);
  EXPECT_LT(pacing_for({3000, 20, false}, 2).message_bytes, 64 << 10);
  EXPECT_LT(pacing_for({125, 50, true}, 2).message_bytes, 64 << 10);
  EXPECT_EQ(pacing_for({3000, 20, false}, 2).message_bytes, kMessageBytes);
  EXPECT_EQ(pacing_for({125, 50, true}, 2).message_bytes, kMessageBytes);
}

// What each of three ranks makes of its transfers. The lowest rank sees the slowest link.
std::array<Pacing, 3> agreed_pacings(std::array<bool, 3> favors_long_messages) {
  constexpr std::size_t kBytes = std::size_t{1} << 20;
  Job job = host_each(3);
  std::array<Pacing, 3> pacings;
  job.before_start = [&](GroupContext& group) {
    const int rank = group.job_rank();
    hook_transport(group).likes_long_messages = favors_long_messages.at(rank);
    SubsetTransport transport(group.transport, group.job_ranks, 1);
    const Health health;
    HostGroup host(group.segment, 0, 1, health, true);
    Context context{transport, group.topology, host, group.job_ranks, false, HeapView(), {}};
    // It keeps the least delay, so many transfers make a busy machine's less likely to count.
    LinkMeter meter;
    for (int transfer = 0; transfer < 256; ++transfer) {
      meter.note(context, kBytes, {kBytes, kBytes}, std::chrono::microseconds(1024 >> rank));
    }
    pacings.at(rank) = context.pacing;
  };
  job.run([](Communicator& /*communicator*/) {});
  return pacings;
}

// Ranks that cut a transfer differently would receive each other's messages in the wrong places.
TEST(Pacing, IsTheSameOnRanksThatSeeDifferentLinks) {
  for (const bool all_favor : {false, true}) {
    const std::array pacings = agreed_pacings({true, all_favor, true});
    for (const Pacing pacing : pacings) {
      EXPECT_DOUBLE_EQ(pacing.rate, 1024);
      EXPECT_EQ(pacing.message_bytes, pacings[0].message_bytes);
      EXPECT_EQ(pacing.lanes, pacings[0].lanes);
    }
    // Not an equality, since a machine so busy that its link seems long gives a third size.
    EXPECT_NE(pacings[0].message_bytes, pacing_for({1024, 1, !all_favor}, 3).message_bytes);
  }
}

TEST(Pacing, DoesNotChangeTheBitsOfASum) {
  constexpr std::int64_t kCount = 150'001;
  for (Job job : {host_each(3), host_each(4), Job{"aabbbcc"}, forced_ring(3)}) {
    std::vector<Scalars> results;
    for (const Pacing pacing : {Pacing(), Pacing{5000, kMostLanes}, Pacing{512 << 10, 1}}) {
      job.settings.message_bytes = pacing.message_bytes;
      job.settings.lanes = pacing.lanes;
      job.run([&](Communicator& communicator) {
        Table table(DType::kFloat32, kCount, 1, inexact_on(communicator.rank(), kCount));
        communicator.allreduce(table.view(), table.view(), {});
        if (communicator.rank() == 0) results.push_back(table.values());
      });
    }
    EXPECT_TRUE(results[0] == results[1] && results[0] == results[2]) << job;
  }
}

class WithDigest : public testing::TestWithParam<Job> {};

TEST_P(WithDigest, ASmallSumTakesNoMessageOfItsOwn) {
  Job job = GetParam();
  std::vector<std::shared_ptr<bench::CountingTransport>> sent(job.hosts.size());
  job.before_start = [&](GroupContext& group) {
    sent[group.job_rank()] = std::make_shared<bench::CountingTransport>(group.transport);
    group.transport = sent[group.job_rank()];
  };
  job.run([&](Communicator& communicator) {
    const std::int64_t before = sent[communicator.rank()]->data_messages;
    EXPECT_EQ(sum_of(communicator, 2), 2 * communicator.size());
    EXPECT_EQ(sent[communicator.rank()]->data_messages, before);
  });
}

TEST_P(WithDigest, ItsBitsAreThoseOfItsOwnRoute) {
  constexpr std::int64_t kCount = 101;
  const auto body = [&](Communicator& communicator) {
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kInt8}) {
      for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kAverage, ReduceOp::kMax}) {
        Table riding(dtype, kCount, 1, inexact_on(communicator.rank(), kCount));
        Table apart = riding;
        communicator.allreduce(riding.view(), riding.view(), {.op = op});
        // A group of two dtypes is two batches, and so cannot ride.
        Table other(DType::kFloat64, 1, 1, {1});
        communicator.grouped_allreduce({apart.view(), other.view()}, {apart.view(), other.view()},
                                       {.op = op});
        EXPECT_EQ(riding.values(), apart.values()) << name_of(dtype) << ' ' << name_of(op);
      }
    }
  };
  GetParam().run(body);
  const std::vector<std::string> algorithms = algorithms_in(GetParam(), body);
  EXPECT_THAT(algorithms[0], testing::EndsWith("with_digest"));
  EXPECT_THAT(algorithms[1], testing::EndsWith("recursive_doubling"));
}

INSTANTIATE_TEST_SUITE_P(, WithDigest,
                         testing::Values(host_each(2), host_each(3), host_each(4), host_each(7),
                                         Job{"aab"}, Job{"abbbcc"}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace ringfuse::test
