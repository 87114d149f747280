// Process sets that overlap launch in one order. The double's NCCL hangs if they do not.
#include <gmock/gmock.h>

#include <list>
#include <random>

#include "gpu/support.h"
#include "support/hooked_transport.h"

namespace ringfuse::test {
namespace {

using testing::Each;
using Ranks = std::vector<int>;

const ReduceOptions kBucket{.op = ReduceOp::kSum, .bucket = true};

TEST(GpuTurn, OverlappingSetsLaunchInOneOrderWhileTheGpusLag) {
  const Job job = on_double({"aabb"});
  job.run([&](Communicator& world) {
    std::list<Communicator> sets;
    for (const std::vector<int>& ranks :
         std::vector<std::vector<int>>{{0, 1}, {1, 2}, {0, 2}, {0, 1, 2, 3}, {0, 1}}) {
      if (std::count(ranks.begin(), ranks.end(), world.rank()) > 0)
        sets.push_back(world.subset(ranks));
    }
    std::vector<std::jthread> threads;
    for (Communicator& set : sets) {
      threads.emplace_back([&] {
        const GpuInts counts(2, 1, job.gpus->make_stream(world.rank()));
        int wanted = 1;
        for (int step = 0; step < 12; ++step, wanted *= set.size())
          set.allreduce(counts, counts, kSum);
        set.allreduce_async(counts, counts, {.op = ReduceOp::kMax}).synchronize();
        EXPECT_THAT(counts.values(), Each(wanted));
      });
    }
    threads.clear();
    world.barrier();
  });
}

// Rank 0 launches the job's transfer, which takes no vote, while rank 1 has yet to see it agreed.
TEST(GpuTurn, ASubsetWaitsUntilItsRanksHaveMadeTheSameLaunchesForTheJob) {
  const Job job = on_double(one_host(2));
  job.run([&](Communicator& world) {
    Communicator both = world.subset({0, 1});
    Stream stream = job.gpus->make_stream(world.rank());
    for (int step = 0; step < 300; ++step) {
      const GpuInts first(1, 1, stream);
      const GpuInts second(1, 2, stream);
      const Handle ahead = world.allreduce_async(first, first, {.op = kSum.op, .bucket = true});
      both.allreduce_async(second, second, kSum).synchronize();  // In opposite orders they hang.
      ahead.synchronize();
      ASSERT_EQ(first.values()[0] + second.values()[0], 6);
    }
  });
}

// Rank 0 opens a round that rank 1 joins only after something else for which it needs rank 0.
TEST(GpuTurn, ThatIsPromisedToALateMemberIsRecalled) {
  for (const Job& hosts : {one_host(3), host_each(3), Job{"aab"}, Job{"abb"}}) {
    const Job job = on_double(hosts);
    job.run([&](Communicator& world) {
      Communicator late = world.subset({0, 1, 2});
      Communicator other = world.subset({0, 1, 2});
      const auto pass_message = [&] {
        const GpuInts message(1, world.rank() + 3);
        if (world.rank() == 0) world.send(message, 1);
        if (world.rank() == 1) world.recv(message, 0);
        return world.rank() == 2 ? 3 : message.values()[0];
      };
      const std::vector<std::function<int()>> needs_of_the_turn{
          [&] { return sum_on_gpu(world, 1); }, [&] { return sum_on_gpu(other, 1); }, pass_message};
      sum_on_gpu(late, 1);
      for (const auto& need_the_turn : needs_of_the_turn) {
        const GpuInts bucket(5, 2);
        std::optional<Handle> handle;
        if (world.rank() == 0) handle = late.allreduce_async(bucket, bucket, kBucket);
        EXPECT_EQ(need_the_turn(), 3);
        if (world.rank() != 0) handle = late.allreduce_async(bucket, bucket, kBucket);
        handle->synchronize();
        EXPECT_THAT(bucket.values(), Each(6));
      }
      world.barrier();
    });
  }
}

TEST(GpuTurn, IsNeverPromisedToAMemberThatHasNoThreadToAnswerARecall) {
  Job job = on_double(host_each(2));
  job.before_start = [](GroupContext& group) {
    hook_transport(group).has_one_thread = group.job_rank() == 1;
  };
  job.run([&](Communicator& world) {
    Communicator late = world.subset({0, 1});
    sum_on_gpu(late, 1);
    const GpuInts bucket(5, 2);
    std::optional<Handle> handle;
    if (world.rank() == 0) handle = late.allreduce_async(bucket, bucket, kBucket);
    for (int call = 0; call < 3; ++call) EXPECT_EQ(sum_on_gpu(world, 1), 2);
    if (world.rank() != 0) handle = late.allreduce_async(bucket, bucket, kBucket);
    handle->synchronize();
    EXPECT_THAT(bucket.values(), Each(4));
  });
}

// All ranks wait in one order, and each submits a bucket at any time before its wait.
TEST(GpuTurn, OrdersBucketsThatRanksSubmitAtRandom) {
  const std::vector<Ranks> members{{0, 1, 2, 3}, {0, 1}, {1, 2}, {0, 2}, {1, 2, 3}, {0, 1}, {3}};
  for (const Job& hosts : {one_host(4), Job{"aabc"}}) {
    const Job job = on_double(hosts);
    job.run([&](Communicator& world) {
      std::list<Communicator> subsets;
      std::vector<Communicator*> sets;  // Null where this rank is no member.
      for (const Ranks& ranks : members) {
        const bool is_member = std::ranges::count(ranks, world.rank()) > 0;
        sets.push_back(sets.empty() ? &world
                       : is_member  ? &subsets.emplace_back(world.subset(ranks))
                                    : nullptr);
      }
      std::mt19937 own(world.rank());
      std::mt19937 common(7);
      for (int step = 0; step < 30; ++step) {
        std::ranges::shuffle(sets, common);
        std::map<Communicator*, std::pair<GpuInts, Handle>> buckets;
        const auto submit = [&](Communicator* set) {
          if (set == nullptr || buckets.contains(set)) return;
          const GpuInts bucket(3, step);
          buckets.try_emplace(set, bucket, set->allreduce_async(bucket, bucket, kBucket));
        };
        for (Communicator* set : sets) {
          submit(sets[own() % sets.size()]);
          submit(set);
          if (set == nullptr) continue;
          buckets.at(set).second.synchronize();
          EXPECT_THAT(buckets.at(set).first.values(), Each(step * set->size()));
        }
      }
      world.barrier();
    });
  }
}

}  // namespace
}  // namespace ringfuse::test
