#include <gmock/gmock.h>

#include <algorithm>
#include <latch>
#include <list>
#include <optional>
#include <thread>

#include "core/text.h"
#include "support/job.h"
#include "support/keyboard.h"
#include "support/table.h"

namespace ringfuse::test {
namespace {

using testing::HasSubstr;
using Ranks = std::vector<int>;

struct Subset {
  Communicator communicator;
  int mask;  // A bit for each member.
};

// Those of `sets` that this rank is a member of.
std::list<Subset> make_subsets(Communicator& job, const std::vector<Ranks>& sets) {
  std::list<Subset> subsets;
  for (const Ranks& ranks : sets) {
    int mask = 0;
    for (const int rank : ranks) mask |= 1 << rank;
    if ((mask >> job.rank() & 1) != 0) subsets.push_back({job.subset(ranks), mask});
  }
  return subsets;
}

const std::vector<Ranks> kOverlapping{{0, 1}, {1, 2}, {2, 0}, {0, 1, 2, 3}, {1, 2, 3}, {3}};

class Subsets : public testing::TestWithParam<Job> {};

TEST_P(Subsets, NumberTheirRanksButTakeTheJobsRoots) {
  GetParam().run([](Communicator& job) {
    if (job.rank() % 2 == 0) return job.barrier();
    Communicator odd = job.subset({3, 1});
    EXPECT_EQ(odd.size(), 2);
    EXPECT_EQ(odd.rank(), job.rank() / 2);
    std::vector<int> value{job.rank()};
    EXPECT_EQ(values_of(odd.allgather(view(value))), (Scalars{1, 3}));
    odd.broadcast(view(value), view(value), 3);
    EXPECT_EQ(value[0], 3);
    EXPECT_THROW(odd.broadcast(view(value), view(value), 0), std::invalid_argument);
    value.resize(job.rank());
    EXPECT_THAT(message_of<MismatchError>([&] { odd.allreduce(view(value), view(value)); }),
                HasSubstr("rank 1 has [1]; rank 3 has [3]"));
    job.barrier();
  });
}

TEST_P(Subsets, OverlapAndShareNamesInOppositeOrders) {
  GetParam().run([](Communicator& job) {
    std::list<Subset> subsets = make_subsets(job, kOverlapping);
    for (int repeat = 0; repeat < 8; ++repeat) {
      if (repeat % 4 == job.rank()) subsets.reverse();
      std::vector<std::vector<int>> values;
      std::vector<Handle> handles;
      for (Subset& subset : subsets) {
        const TensorView tensor =
            view(values.emplace_back(repeat % 2 ? 9'001 : 1, 1 << job.rank()));
        handles.push_back(subset.communicator.allreduce_async(tensor, tensor,
                                                              {.name = "x", .op = ReduceOp::kSum}));
      }
      std::size_t index = 0;
      for (const Subset& subset : subsets) {
        handles[index].wait();
        EXPECT_EQ(values[index], std::vector(values[index].size(), subset.mask));
        ++index;
      }
    }
    job.barrier();
  });
}

TEST_P(Subsets, RunAtOnceOnThreadsOfTheirOwn) {
  GetParam().run([](Communicator& job) {
    std::list<Subset> subsets = make_subsets(job, kOverlapping);
    std::vector<std::jthread> threads;
    for (Subset& subset : subsets) {
      threads.emplace_back([&] {
        for (int step = 0; step < 10; ++step) {
          EXPECT_EQ(sum_of(subset.communicator, step << job.rank()), step * subset.mask);
        }
      });
    }
    threads.clear();
    job.barrier();
  });
}

TEST_P(Subsets, EndAloneAndCanBeMadeAgain) {
  GetParam().run([](Communicator& job) {
    for (int repeat = 0; repeat < 3; ++repeat) {
      if (job.rank() > 0) {
        Communicator rest = job.subset({1, 2, 3});
        EXPECT_EQ(sum_of(rest, repeat), 3 * repeat);
        if (job.rank() != 2) {
          EXPECT_THAT(message_of<ShutdownError>([&] { sum_of(rest, 1); }),
                      HasSubstr("called shutdown"));
        }
      }
      EXPECT_EQ(sum_of(job, 1), 4);
    }
  });
}

TEST_P(Subsets, OutliveARankThatIsNotInThem) {
  GetParam().run([](Communicator& job) {
    if (job.rank() == 0) return job.barrier();
    Communicator rest = job.subset({1, 2, 3});
    job.barrier();
    EXPECT_THROW(job.barrier(), ShutdownError);
    EXPECT_EQ(sum_of(rest, 1), 3);
  });
}

TEST_P(Subsets, EndWithTheJob) {
  GetParam().run([](Communicator& job) {
    Communicator all = job.subset({0, 1, 2, 3});
    if (job.rank() == 2) job.shutdown();
    EXPECT_THROW(sum_of(all, 1), ShutdownError);
  });
}

// An interrupted `start_timeline` is a failure that a rank can bring about by itself.
TEST_P(Subsets, AllHearOfAFailureEvenOfARankOutsideThem) {
  const auto key = std::make_shared<Keyboard>();
  Job failing = GetParam();
  failing.interrupter = key;
  std::latch ready(4);
  std::latch all_heard(4);
  failing.run([&](Communicator& job) {
    std::list<Subset> subsets = make_subsets(job, {{0, 1}, {1, 2}, {2, 3}});
    ready.arrive_and_wait();
    if (job.rank() == 0) {
      key->pressed = true;
      EXPECT_THROW(job.start_timeline("/dev/null"), Interrupted);
    }
    for (Subset& subset : subsets) {
      EXPECT_THAT(
          message_of<ShutdownError>([&] { sum_of(subset.communicator, 1, cat(job.rank())); }),
          HasSubstr("rank 0 failed: it was interrupted"));
    }
    all_heard.arrive_and_wait();
  });
}

INSTANTIATE_TEST_SUITE_P(, Subsets,
                         testing::Values(one_host(4), host_each(4), Job{"aabb"}, forced_ring(4)),
                         testing::PrintToStringParamName());

TEST(SubsetsRefuse, BadMembersAndNesting) {
  one_host(2).run([](Communicator& job) {
    const int me = job.rank();
    for (const Ranks& bad : {Ranks{}, Ranks{1 - me}, Ranks{me, me}, Ranks{me, 2}, Ranks{me, -1}}) {
      EXPECT_THROW(std::ignore = job.subset(bad), std::invalid_argument);
    }
    Communicator both = job.subset({0, 1});
    EXPECT_THROW(std::ignore = both.subset({0, 1}), std::invalid_argument);
    EXPECT_EQ(sum_of(both, 1), 2);
  });
}

}  // namespace
}  // namespace ringfuse::test
