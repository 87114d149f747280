#include "support/job.h"

#include <gtest/gtest.h>

#include <barrier>
#include <cstdlib>
#include <thread>

#include "api/communicator_factory.h"
#include "gpu/gpu_double.h"
#include "transport/in_process.h"

namespace ringfuse::test {

int device_under_test() {
  static const int kDevice = std::getenv("RINGFUSE_TEST_GPU_DOUBLE") != nullptr ? 0 : kHost;
  return kDevice;
}

TensorView allocate(DType dtype, std::vector<std::int64_t> shape) {
  TensorView tensor = TensorView::allocate(dtype, std::move(shape));
  tensor.gpu = device_under_test();
  return tensor;
}

void Job::run(const std::function<void(Communicator&)>& body) const {
  const int size = int(hosts.size());
  std::vector<std::unique_ptr<Transport>> transports = make_in_process_transports(size);
  std::vector<std::shared_ptr<Segment>> segments(size);
  std::barrier connected(size);
  const bool needs_double = !gpus && device_under_test() != kHost;
  const std::shared_ptr<GpuDouble> used_gpus = needs_double ? std::make_shared<GpuDouble>() : gpus;
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      Settings own = settings;
      own.gpu_buffer_bytes = 64 << 10;  // So that short tensors too pass through it in pieces.
      own.gpu_abort_grace = std::chrono::milliseconds(10);
      own.host_id = hosts.substr(rank, 1);
      GroupContext group = connect_ranks(std::move(transports[rank]), own);
      // ThreadSanitizer knows memory by its address, so a host's ranks must use one mapping.
      segments[rank] = group.segment;
      connected.arrive_and_wait();
      group.segment = segments[group.topology.local().ranks[0]];
      if (before_start) before_start(group);
      try {
        Communicator communicator =
            CommunicatorFactory::make(std::move(group), own, rank == 0 ? interrupter : nullptr,
                                      [&] { return used_gpus->api_for(rank); });
        body(communicator);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << rank << " threw: " << error.what();
      }
    });
  }
  threads.clear();
  if (used_gpus) used_gpus->expect_all_released();
}

Job one_host(int ranks) { return {std::string(ranks, 'a')}; }

Job host_each(int ranks) {
  Job job;
  for (int rank = 0; rank < ranks; ++rank) job.hosts += char('0' + rank);
  return job;
}

Job forced_ring(int ranks) { return {std::string(ranks, 'a'), {.force_ring = true}}; }

std::vector<Job> every_route() { return {one_host(3), host_each(3), {"aabbb"}, forced_ring(3)}; }

std::string name_of(const Job& job) {
  const std::string ranks = std::to_string(job.hosts.size());
  if (job.settings.force_ring) return "ring_of_" + ranks;
  if (job.hosts[0] == '0') return "hosts_" + ranks;
  return job.hosts == one_host(int(job.hosts.size())).hosts ? "one_host_" + ranks : job.hosts;
}

int sum_of(Communicator& communicator, int value, const std::string& name) {
  std::vector values{value};
  const TensorView tensor = view(values);
  communicator.allreduce(tensor, tensor, {.name = name, .op = ReduceOp::kSum});
  return values[0];
}

}  // namespace ringfuse::test
