#include "gpu/gpu_double.h"

#include <gtest/gtest.h>

#include "core/text.h"
#include "gpu/double_nccl.h"

namespace ringfuse::test {

std::shared_ptr<cuda::Api> GpuDouble::api_for(int rank) {
  const Machine::Lock lock = machine.lock();
  has_ended = false;
  if (ranks[rank].identity.empty()) ranks[rank].identity = cat("the GPU of rank ", rank);
  return std::make_shared<DoubleNccl>(shared_from_this(), rank);
}

Stream GpuDouble::make_stream(int rank, int gpu) {
  const Machine::Lock lock = machine.lock();
  return machine.make_stream(rank, gpu);
}

void GpuDouble::enqueue(Stream stream, std::function<void()> work) {
  Machine::Lock lock = machine.lock();
  machine.enqueue(lock, stream, [work = std::move(work)] {
    work();
    return true;
  });
}

std::function<void()> GpuDouble::hold(Stream stream) {
  const auto released = std::make_shared<bool>(false);
  Machine::Lock lock = machine.lock();
  machine.enqueue(lock, stream, [released] { return *released; });
  return [this, released] {
    const Machine::Lock releasing = machine.lock();
    *released = true;
    machine.stir();
  };
}

void GpuDouble::wait_until_still() {
  Machine::Lock lock = machine.lock();
  machine.wait_until_still(lock);
}

int GpuDouble::calls(int rank, const std::string& name) {
  const Machine::Lock lock = machine.lock();
  return ranks[rank].calls[name];
}

int GpuDouble::count(int rank, const std::string& what) {
  const Machine::Lock lock = machine.lock();
  return ranks[rank].counts[what];
}

void GpuDouble::await_call(int rank, const std::string& name) {
  while (calls(rank, name) == 0) std::this_thread::yield();
}

void GpuDouble::thaw() {
  const Machine::Lock lock = machine.lock();
  for (auto& [number, rank] : ranks) rank.freezes_in.clear();
  machine.stir();
}

void GpuDouble::expect_all_released() {
  Machine::Lock lock = machine.lock();
  has_ended = true;
  machine.stir();
  lock.unlock();
  while (threads_on_gpus > 0) std::this_thread::yield();
  lock.lock();
  machine.wait_until_still(lock);
  EXPECT_EQ(machine.unfinished_tasks(), 0);
  // A rank whose calls fail cannot always tell when its memory is free to go.
  for (const int rank : communicators)
    EXPECT_TRUE(ranks[rank].faulted && ranks[rank].fault->for_good);
  for (const auto& [address, held] : memory) EXPECT_TRUE(ranks[held.first].faulted);
}

}  // namespace ringfuse::test
