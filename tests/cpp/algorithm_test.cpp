// The choice of algorithm, its tuning, and what the algorithms cost.
#include <gmock/gmock.h>

#include <bit>
#include <thread>

#include "benchmarks/native/counting_transport.h"
#include "collectives/algorithm.h"
#include "collectives/network/network_allreduce.h"
#include "collectives/network/pipeline.h"
#include "support/captured_log.h"
#include "support/trace.h"
#include "transport/in_process.h"

namespace ringfuse::test {
namespace {

std::vector<int> inputs_of(int rank, std::size_t count) {
  std::vector<int> values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = int(i % 1009) + (1 << rank);
  return values;
}

void expect_sums(const std::vector<int>& values, int ranks) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    ASSERT_EQ(values[i], int(i % 1009) * ranks + (1 << ranks) - 1) << i << " of " << values.size();
  }
}

void sum_and_check(Communicator& communicator, std::size_t count) {
  std::vector<int> values = inputs_of(communicator.rank(), count);
  const TensorView tensor = TensorView::of(values.data(), count);
  communicator.allreduce(tensor, tensor, {.op = ReduceOp::kSum});
  expect_sums(values, communicator.size());
}

TEST(CostModel, ChoosesFewStepsForShortTensorsAndFewBytesForLongOnes) {
  for (const int hosts : {4, 6, 64, 1000}) {
    EXPECT_EQ(cheapest_between_hosts({}, hosts, 8), Algorithm::kRecursiveDoubling) << hosts;
    EXPECT_NE(cheapest_between_hosts({}, hosts, 1 << 30), Algorithm::kRecursiveDoubling) << hosts;
  }
  EXPECT_EQ(cheapest_between_hosts({}, 6, 1 << 30), Algorithm::kRing);
  EXPECT_EQ(cheapest_between_hosts({}, 64, 256 << 10), Algorithm::kHalvingDoubling);
  EXPECT_EQ(cheapest_between_hosts({.message = 0.01}, 6, 32 << 10), Algorithm::kRing);
  EXPECT_EQ(cheapest_between_hosts({.message = 1e4}, 6, 32 << 10), Algorithm::kRecursiveDoubling);
}

TEST(HalvingDoubling, SumsForAnyNumberOfRanksAndElements) {
  for (int ranks = 2; ranks <= 9; ++ranks) {
    const auto transports = make_in_process_transports(ranks);
    std::vector<std::jthread> threads;
    for (int rank = 0; rank < ranks; ++rank) {
      threads.emplace_back([&, rank] {
        const Topology topology(rank, std::vector(ranks, 0));
        Wire wire(*transports[rank], topology.everyone(), kFirstLaneTag);
        const Health health;
        Waiter waiter(health, nullptr);
        for (const std::size_t count : {1, 2, 7, 8, 1001}) {
          std::vector<int> input = inputs_of(rank, count);
          std::vector<int> separate(count);
          std::vector<int> inbox(count + ranks);
          const auto bytes = [](auto& ints) { return reinterpret_cast<std::byte*>(ints.data()); };
          for (std::vector<int>* output : {&separate, &input}) {
            const Chunk chunk{{DType::kInt32}, count, bytes(input), bytes(*output), bytes(inbox)};
            run_task(butterfly_allreduce(wire, chunk, true), wire, waiter);
            expect_sums(*output, ranks);
          }
        }
      });
    }
  }
}

TEST(HalvingDoubling, ServesMiddleSizesOnOneLevelAndOnTwo) {
  const auto sweep = [](Communicator& communicator) {
    for (const std::size_t count : {2, 7000, 30'001}) sum_and_check(communicator, count);
  };
  EXPECT_THAT(algorithms_in(host_each(8), sweep),
              testing::ElementsAre("with_digest", "recursive_doubling", "halving_doubling"));
  EXPECT_THAT(
      algorithms_in(Job{"aabbccddeefghh"}, sweep),
      testing::ElementsAre("shm+with_digest", "shm+recursive_doubling", "shm+halving_doubling"));
}

TEST(Agreement, TakesLogHostsMessagesFromLeadersAndNoneFromOthers) {
  for (Job job : {host_each(2), host_each(5), host_each(16), Job{"aaabbbccc"}}) {
    std::vector<std::shared_ptr<bench::CountingTransport>> sent(job.hosts.size());
    job.before_start = [&](GroupContext& group) {
      sent[group.job_rank()] = std::make_shared<bench::CountingTransport>(group.transport);
      group.transport = sent[group.job_rank()];
    };
    job.run([&](Communicator& communicator) {
      const std::atomic<std::int64_t>& messages = sent[communicator.rank()]->agreement_messages;
      const std::int64_t before = messages;
      sum_and_check(communicator, 1);
      const int steps = int(std::bit_width(unsigned(communicator.cross_size() - 1)));
      EXPECT_EQ(messages - before, communicator.local_rank() == 0 ? steps : 0) << job;
    });
  }
}

TEST(Autotune, ReportsWhatItMeasuredAndKeepsResultsRight) {
  for (Job job : {one_host(2), Job{"aab"}}) {
    job.settings = {.autotune = true, .log_level = LogLevel::kInfo};
    const CapturedLog log;
    job.run([](Communicator& communicator) {
      for (const std::size_t count : {1, 2000, 30'001, 700'001}) sum_and_check(communicator, count);
    });
    EXPECT_EQ(log.count(job.hosts == "aa" ? "autotune: a barrier" : "autotune: a message"), 1);
    EXPECT_THAT(log.text(), testing::Not(testing::ContainsRegex(" (-|0 |inf |nan )")));
  }
}

}  // namespace
}  // namespace ringfuse::test
