#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "cuda/api.h"
#include "gpu/machine.h"
#include "gpu/nccl_world.h"

namespace ringfuse::test {

// CUDA and NCCL for all the ranks of a job, on host memory.
class GpuDouble : public std::enable_shared_from_this<GpuDouble> {
 public:
  struct Fault {
    std::string call;
    int occurrence = 0;
    bool for_good = false;  // The GPU is lost: it stops, and every later call fails too.
  };

  // Set these before the job starts, or under the machine's lock.
  struct Rank {
    std::string identity;
    int gpus = 1;
    int nccl_version = 22800;
    std::optional<Fault> fault;
    int ignored_wait = -1;  // Which call of `wait` does nothing.
    std::string background_error;
    std::string freezes_in;  // A call that does not return until `thaw`.
    int gpu_of_memory = 0;

    std::map<std::string, int> calls;
    std::map<std::string, int> counts;  // Of what is no call of its own.
    bool faulted = false;
  };

  std::shared_ptr<cuda::Api> api_for(int rank);

  // For the tests' own streams.
  Stream make_stream(int rank, int gpu = 0);
  void enqueue(Stream stream, std::function<void()> work);
  // Holds the stream's later work back until the result is called.
  std::function<void()> hold(Stream stream);
  void wait_until_still();
  int calls(int rank, const std::string& name);
  int count(int rank, const std::string& what);
  void await_call(int rank, const std::string& name);
  void thaw();

  // After the job: no work, communicator or memory may be left.
  void expect_all_released();

  Machine machine;
  bool mirrors_peers = false;  // For a double that has only one of the job's ranks.
  bool has_ended = false;      // It ends the set-ups that ranks have left behind.
  std::atomic<int> threads_on_gpus{0};
  std::map<int, Rank> ranks;
  std::map<cuda::CommId, std::shared_ptr<NcclWorld>> worlds;
  std::map<void*, std::pair<int, std::shared_ptr<void>>> memory;  // With its rank.
  std::multiset<int> communicators;                               // Their ranks.
};

}  // namespace ringfuse::test
