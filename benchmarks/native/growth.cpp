// How costs grow, with threads for ranks. Prints a line of JSON for each figure.
#include <sys/resource.h>

#include <algorithm>
#include <iostream>
#include <thread>

#include "api/communicator_factory.h"
#include "bench/race.h"
#include "benchmarks/native/counting_transport.h"
#include "collectives/algorithm.h"
#include "core/text.h"
#include "transport/in_process.h"

namespace ringfuse::bench {
namespace {

constexpr std::array<std::size_t, 3> kSizes{8, 256 << 10, 4 << 20};

void run_job(int ranks, bool apart,
             const std::function<void(Communicator&, CountingTransport&)>& body) {
  std::vector<std::unique_ptr<Transport>> transports = make_in_process_transports(ranks);
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      const Settings settings{.host_id = apart ? std::to_string(rank) : ""};
      GroupContext group = connect_ranks(std::move(transports[rank]), settings);
      const auto counter = std::make_shared<CountingTransport>(group.transport);
      group.transport = counter;
      Communicator communicator = CommunicatorFactory::make(std::move(group), settings, nullptr);
      body(communicator, *counter);
    });
  }
}

std::vector<float> inputs_of(const Communicator& communicator, std::size_t count) {
  std::vector<float> values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = input_value(0, i, communicator.rank());
  return values;
}

void require_sums(const Communicator& communicator, const std::vector<float>& values) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (values[i] != summed_value(0, i, communicator.size())) throw Error("a sum is wrong");
  }
}

void count_messages(Communicator& communicator, CountingTransport& sent) {
  for (const std::size_t bytes : kSizes) {
    std::vector<float> values = inputs_of(communicator, bytes / sizeof(float));
    const TensorView tensor = TensorView::of(values.data(), values.size());
    sent.agreement_messages = sent.data_messages = sent.bytes = 0;
    communicator.allreduce(tensor, tensor, {.op = ReduceOp::kSum});
    require_sums(communicator, values);
    if (communicator.rank() != 0) continue;
    std::cout << R"({"race": "messages", "hosts": )" << communicator.size() << R"(, "bytes": )"
              << bytes << R"(, "agreement_messages": )" << sent.agreement_messages
              << R"(, "data_messages": )" << sent.data_messages << R"(, "bytes_sent": )"
              << sent.bytes << "}\n";
  }
}

double microseconds_a_tensor(Communicator& communicator, const std::vector<std::string>& names) {
  constexpr std::size_t kLength = 4;
  std::vector<float> values = inputs_of(communicator, names.size() * kLength);
  std::vector<Handle> handles;
  handles.reserve(names.size());
  communicator.barrier();
  const TimePoint start = Clock::now();
  for (const std::string& name : names) {
    const TensorView tensor = TensorView::of(&values[handles.size() * kLength], kLength);
    handles.push_back(
        communicator.allreduce_async(tensor, tensor, {.name = name, .op = ReduceOp::kSum}));
  }
  for (const Handle& handle : handles) handle.wait();
  handles.clear();
  const std::chrono::duration<double, std::micro> taken = Clock::now() - start;
  require_sums(communicator, values);
  return taken.count() / double(names.size());
}

void time_pending(Communicator& communicator, CountingTransport& /*sent*/) {
  constexpr int kSamples = 15;
  std::map<int, std::vector<double>> times;
  for (int sample = 0; sample < kSamples; ++sample) {
    for (const int count : {100, 1000, 10'000, 100'000}) {
      std::vector<std::string> names;
      for (int i = 0; i < count; ++i) names.push_back(cat("g", i));
      microseconds_a_tensor(communicator, names);
      times[count].push_back(microseconds_a_tensor(communicator, names));
    }
  }
  for (auto& [count, each] : times) {
    std::ranges::sort(each);
    if (communicator.rank() != 0) continue;
    std::cout << R"({"race": "pending", "tensors": )" << count << R"(, "us_a_tensor": )"
              << each[kSamples / 2] << "}\n";
  }
}

void project(int hosts, std::size_t bytes) {
  const CostModel costs;
  const Algorithm algorithm = cheapest_between_hosts(costs, hosts, bytes);
  const double agreement = cost_of(Algorithm::kTree, costs, hosts, 0);
  std::cout << R"({"race": "projection", "hosts": )" << hosts << R"(, "bytes": )" << bytes
            << R"(, "algorithm": ")" << name_of(algorithm) << R"(", "us": )"
            << agreement + cost_of(algorithm, costs, hosts, bytes) << "}\n";
}

}  // namespace
}  // namespace ringfuse::bench

int main() {  // NOLINT(bugprone-exception-escape): that ends the program
  using namespace ringfuse::bench;
  rlimit files{};  // 256 ranks have more sockets than a process may by default.
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);

  run_job(2, false, time_pending);
  for (int hosts = 2; hosts <= 256; hosts *= 2) run_job(hosts, true, count_messages);
  for (const int hosts : {16, 256, 1024}) {
    for (const std::size_t bytes : {8, 256 << 10, 4 << 20, 100 << 20}) project(hosts, bytes);
  }
}
