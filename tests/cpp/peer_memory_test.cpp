// Transfers that use the peers' tensors where they lie, and what happens when they cannot.
#include <gmock/gmock.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <barrier>

#include "shm/heap.h"
#include "shm/peer_memory.h"
#include "support/trace.h"

namespace ringfuse::test {
namespace {

using testing::Each;
using testing::ElementsAre;

constexpr std::int64_t kLargeCount = 40'003;
const ReduceOptions kSum{.op = ReduceOp::kSum};

std::span<int> ints_of(const TensorView& tensor) {
  return {static_cast<int*>(tensor.data), tensor.count()};
}

int peer_value_at(std::size_t index, int rank) { return int(index % 1009) * (rank + 1); }

TensorView filled(TensorView tensor, int rank) {
  for (std::size_t i = 0; i < tensor.count(); ++i) ints_of(tensor)[i] = peer_value_at(i, rank);
  return tensor;
}

TensorView shared(Communicator& communicator, std::int64_t count = kLargeCount) {
  return filled(communicator.allocate(DType::kInt32, {count}), communicator.rank());
}

TensorView unshared(const Communicator& communicator, std::int64_t count = kLargeCount) {
  return filled(TensorView::allocate(DType::kInt32, {count}), communicator.rank());
}

void expect_sum(const TensorView& tensor, int ranks) {
  for (std::size_t i = 0; i < tensor.count(); ++i) {
    ASSERT_EQ(ints_of(tensor)[i], peer_value_at(i, 0) * ranks * (ranks + 1) / 2) << i;
  }
}

void sum_tensors_and_check(Communicator& communicator, const std::vector<TensorView>& tensors) {
  communicator.grouped_allreduce(tensors, tensors, kSum);
  for (const TensorView& tensor : tensors) expect_sum(tensor, communicator.size());
}

TEST(ZeroCopy, TakesGroupsViewsAndSeparateOutputs) {
  for (const int ranks : {2, 3}) {
    const auto algorithms = algorithms_in(one_host(ranks), [](Communicator& communicator) {
      const TensorView padding = shared(communicator, 5000 * communicator.rank());
      sum_tensors_and_check(communicator, {shared(communicator, 3), shared(communicator, 0),
                                           shared(communicator), shared(communicator, 70)});

      const TensorView whole = shared(communicator, kLargeCount + 10);
      const std::size_t offset = 1 + communicator.rank();
      const TensorView part = TensorView::of(&ints_of(whole)[offset], kLargeCount);
      sum_tensors_and_check(communicator, {filled(part, communicator.rank())});
      EXPECT_EQ(ints_of(whole)[offset - 1], peer_value_at(offset - 1, communicator.rank()));
      EXPECT_EQ(ints_of(whole)[offset + kLargeCount],
                peer_value_at(offset + kLargeCount, communicator.rank()));

      const TensorView input = shared(communicator);
      const TensorView output = shared(communicator);
      communicator.allreduce(input, output, kSum);
      expect_sum(output, communicator.size());
      EXPECT_THAT(ints_of(input), testing::ElementsAreArray(ints_of(unshared(communicator))));
    });
    EXPECT_THAT(algorithms, ElementsAre("zero_copy", "zero_copy", "zero_copy"));
  }
}

TEST(ZeroCopy, GivesWayUnlessEveryTensorOfEveryRankIsShared) {
  const auto algorithms = algorithms_in(one_host(3), [](Communicator& communicator) {
    for (int odd_one = 0; odd_one < 3; ++odd_one) {
      const bool odd = communicator.rank() == odd_one;
      sum_tensors_and_check(communicator, {shared(communicator), odd ? unshared(communicator, 9)
                                                                     : shared(communicator, 9)});
    }
    const TensorView tensor = shared(communicator);
    communicator.allreduce(tensor, tensor, {.op = ReduceOp::kSum, .prescale = 2});
    EXPECT_EQ(ints_of(tensor)[1], 12);
  });
  EXPECT_THAT(algorithms, testing::AllOf(testing::SizeIs(4), Each("two_shot")));
}

TEST(ZeroCopy, WorksInASubsetAndSharedTensorsCrossHosts) {
  const auto algorithms = algorithms_in(Job{"aab"}, [](Communicator& communicator) {
    if (communicator.rank() < 2) {
      Communicator pair = communicator.subset({0, 1});
      sum_tensors_and_check(pair, {shared(communicator), shared(pair)});
    }
    sum_tensors_and_check(communicator, {shared(communicator)});
  });
  EXPECT_THAT(algorithms, ElementsAre("zero_copy", testing::StartsWith("shm+")));
}

TEST(ZeroCopy, FollowsAHeapThatGrowsAndIsReused) {
  one_host(2).run([](Communicator& communicator) {
    std::vector<TensorView> kept;
    for (std::int64_t step = 1; step <= 12; ++step) {
      kept.push_back(shared(communicator, step * 9001));
      sum_tensors_and_check(communicator, {kept.back()});
      if (step % 3 == communicator.rank()) kept.erase(kept.begin());
    }
    for (const TensorView& tensor : kept) expect_sum(tensor, 2);
  });
}

TEST(Heap, ReturnsPagesAndPlacesAndOutlivesTheJob) {
  std::shared_ptr<Segment> segment;
  TensorView survivor;
  Job job = one_host(2);
  job.before_start = [&](const GroupContext& group) {
    if (group.job_rank() == 0) segment = group.segment;
  };
  job.run([&](Communicator& communicator) {
    if (communicator.rank() != 0) return;
    const auto size_and_blocks = [&] {
      struct stat status {};
      fstat(segment->file().get(), &status);
      return std::pair(status.st_size, status.st_blocks);
    };
    shared(communicator);
    const auto after_first = size_and_blocks();
    for (int repeat = 0; repeat < 5; ++repeat) shared(communicator);
    EXPECT_EQ(size_and_blocks(), after_first);
    survivor = shared(communicator);
    EXPECT_GT(size_and_blocks().second, after_first.second);

    const TensorView untouched = communicator.allocate(DType::kUInt8, {1 << 28});
    EXPECT_LT(size_and_blocks().second * 512, 1 << 24);

    EXPECT_THROW(shared(communicator, std::int64_t{1} << 50), std::bad_alloc);
    EXPECT_THROW(shared(communicator, -1), std::invalid_argument);
  });
  segment.reset();
  expect_sum(survivor, 1);
}

TEST(Heap, AnUnsharedTensorKeepsItsValuesAndNoPeerReachesIt) {
  std::shared_ptr<Heap> heap;
  Job job = one_host(2);
  job.before_start = [&](const GroupContext& group) {
    if (group.job_rank() == 0) heap = std::make_shared<Heap>(group.segment);
  };
  job.run([](Communicator& /*communicator*/) {});
  const std::shared_ptr<void> memory = heap->allocate(3 * sizeof(int));
  const TensorView tensor = TensorView::of(static_cast<int*>(memory.get()) + 1, 2);
  const std::size_t offset = heap->offset_of(std::as_bytes(ints_of(tensor))).value_or(0);
  HeapView of_peer(heap);
  int* theirs = reinterpret_cast<int*>(of_peer.map_up_to(offset + tensor.bytes()) + offset);
  theirs[0] = 7;
  heap->unshare(tensor);
  theirs[1] = 8;
  EXPECT_THAT(ints_of(tensor), ElementsAre(7, 0));
}

// For this thread and those that it starts, as a container's filter does.
void deny_reading_other_processes() {
  std::array<sock_filter, 4> rules{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{rules.size(), rules.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

void move_blocks(Communicator& communicator) {
  const int me = communicator.rank();
  const auto expect_block = [](std::span<const int> block, std::size_t first, int rank) {
    for (std::size_t i = 0; i < block.size(); ++i)
      ASSERT_EQ(block[i], peer_value_at(first + i, rank));
  };
  const TensorView own = unshared(communicator);
  communicator.broadcast(own, own, 2);
  expect_block(ints_of(own), 0, 2);

  const TensorView gathered = communicator.allgather(unshared(communicator, kLargeCount * me));
  expect_block(ints_of(gathered).first(kLargeCount), 0, 1);
  expect_block(ints_of(gathered).subspan(kLargeCount), 0, 2);

  const TensorView exchanged =
      communicator.alltoall_async(unshared(communicator, 3 * kLargeCount)).result();
  for (int rank = 0; rank < 3; ++rank) {
    expect_block(ints_of(exchanged).subspan(rank * kLargeCount, kLargeCount), me * kLargeCount,
                 rank);
  }
}

TEST(SingleCopy, MovesLargeBlocksWhereTheKernelAllows) {
  const bool allowed = is_reachable(PeerMemory().identity());
  const char* wanted = allowed ? "single_copy" : "one_shot";
  EXPECT_THAT(algorithms_in(one_host(3), move_blocks), ElementsAre(wanted, wanted, wanted));
}

TEST(SingleCopy, AllRanksGiveWayIfOneIsDenied) {
  Job job = one_host(3);
  job.before_start = [](const GroupContext& group) {
    if (group.job_rank() == 1) deny_reading_other_processes();
  };
  EXPECT_THAT(algorithms_in(job, move_blocks), ElementsAre("one_shot", "one_shot", "one_shot"));
}

TEST(SingleCopy, DoesNotMistakeAnotherProcessForThePeer) {
  const PeerMemory memory;
  PeerMemory::Identity stranger = memory.identity();
  ++stranger.token;
  EXPECT_FALSE(is_reachable(stranger));
}

}  // namespace
}  // namespace ringfuse::test
