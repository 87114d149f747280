#pragma once

#include <map>
#include <memory>
#include <random>
#include <set>
#include <vector>

#include "cuda/api.h"

namespace ringfuse::test {

struct NcclCall {
  enum class Kind { kAllreduce, kReducescatter, kReduce, kAllgather, kBroadcast, kSend, kReceive };

  [[nodiscard]] bool is_collective() const { return kind != Kind::kSend && kind != Kind::kReceive; }

  Kind kind;
  const void* from;
  void* to;
  std::size_t count;
  cuda::NcclReduction reduction{DType::kUInt8, ReduceOp::kSum};
  int peer = -1;  // Or the root.

  int rank = 0;
  bool done = false;
};

using NcclCallPtr = std::shared_ptr<NcclCall>;

// Pairs the calls of one communicator's ranks by their order, as NCCL does, and carries them out.
// A broken rule fails the test.
class NcclWorld {
 public:
  // If it `mirrors`, one rank joins, and the others are taken to make the same calls as that one.
  NcclWorld(int size, bool mirrors) : size_(size), mirrors_(mirrors) {}

  [[nodiscard]] int size() const { return size_; }
  bool join(int rank);
  [[nodiscard]] bool complete() const { return mirrors_ || int(issued_.size()) == size_; }
  // At each collective. True for the rank's first.
  bool connect(int rank) { return connected_.insert(rank).second; }
  [[nodiscard]] bool connected() const { return mirrors_ || int(connected_.size()) == size_; }

  // For a call that has come to the front of its stream. The last of a match does the work.
  void arrive(const NcclCallPtr& call, std::mt19937& random);
  // After an abort: the rank's memory is touched no more, and its peers go on waiting.
  void withdraw(int rank);

 private:
  // A channel is the collectives, or the messages from one rank to another.
  using Channel = std::pair<int, int>;

  int size_;
  bool mirrors_;
  std::set<int> connected_;
  std::map<int, std::map<std::pair<Channel, bool>, int>> issued_;  // By rank.
  std::map<std::pair<Channel, int>, std::vector<NcclCallPtr>> waiting_;
};

}  // namespace ringfuse::test
