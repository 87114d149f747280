#pragma once

#include <functional>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "bootstrap/group_context.h"
#include "core/settings.h"
#include "ringfuse/ringfuse.h"

namespace ringfuse::test {

class GpuDouble;

// GPU 0 of the double if RINGFUSE_TEST_GPU_DOUBLE is set, and otherwise the host. The tensors that
// `view` and `allocate` make are there, so the same tests cover both executors.
int device_under_test();

// A job whose ranks are threads, with the real handshake, sockets and shared memory.
struct Job {
  std::string hosts;  // A letter a rank: "aab" is two ranks on one host and one on another.
  Settings settings{};
  std::shared_ptr<Interrupter> interrupter{};                 // Rank 0's.
  std::function<void(GroupContext&)> before_start = nullptr;  // On each rank.

  std::shared_ptr<GpuDouble> gpus{};  // Each run makes its own, if it needs one and this is null.

  // Each rank shuts down when its body returns.
  void run(const std::function<void(Communicator&)>& body) const;
};

Job one_host(int ranks);
Job host_each(int ranks);
Job forced_ring(int ranks);

// One of each way that bytes can travel.
std::vector<Job> every_route();

std::string name_of(const Job& job);
inline std::ostream& operator<<(std::ostream& out, const Job& job) { return out << name_of(job); }

template <class T>
TensorView view(std::vector<T>& values) {
  TensorView tensor = TensorView::of(values.data(), values.size());
  tensor.gpu = device_under_test();
  return tensor;
}

TensorView allocate(DType dtype, std::vector<std::int64_t> shape);

// The sum of one value from each rank.
int sum_of(Communicator& communicator, int value, const std::string& name = "");

// The message of the `Exception` that `call` throws.
template <class Exception>
std::string message_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const Exception& error) {
    return error.what();
  }
  return "nothing was thrown";
}

}  // namespace ringfuse::test
