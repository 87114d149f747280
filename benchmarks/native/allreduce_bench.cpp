#include "benchmarks/native/allreduce_bench.h"

#include <mpi.h>

#include <algorithm>
#include <array>
#include <functional>
#include <span>

namespace ringfuse::bench {
namespace {

constexpr double kSecondsPerSample = 2e-3;
constexpr double kSecondsPerContestant = 0.25;
constexpr int kFewestSamples = 7;
constexpr int kMostSamples = 51;

// Every sum is exact in float32, and the period is prime, so that a misplaced slice shows.
constexpr std::size_t kPeriod = 251;

class Workload {
 public:
  Workload(const Communicator& communicator, const std::vector<std::size_t>& counts, bool in_place)
      : rank_(std::size_t(communicator.rank())), size_(std::size_t(communicator.size())) {
    for (const std::size_t count : counts) {
      const auto allocate = [&] {
        return TensorView::allocate(DType::kFloat32, {std::int64_t(count)});
      };
      inputs_.push_back(allocate());
      outputs_.push_back(in_place ? inputs_.back() : allocate());
    }
  }

  [[nodiscard]] std::size_t tensors() const { return inputs_.size(); }
  [[nodiscard]] TensorView input(std::size_t t) const { return view(inputs_[t]); }
  [[nodiscard]] TensorView output(std::size_t t) const { return view(outputs_[t]); }

  void reduce_with_mpi() const {
    for (std::size_t t = 0; t < tensors(); ++t) {
      void* output = outputs_[t].data;
      MPI_Allreduce(inputs_[t].data == output ? MPI_IN_PLACE : inputs_[t].data, output,
                    int(outputs_[t].shape[0]), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    }
  }

  // The number of wrong elements after one `call` on fresh inputs.
  [[nodiscard]] std::int64_t check(const std::function<void()>& call) const {
    for (std::size_t t = 0; t < tensors(); ++t) {
      std::fill_n(floats(outputs_[t]).data(), outputs_[t].count(), -1.F);
      std::size_t at = t;
      for (float& value : floats(inputs_[t])) value = float(at++ % kPeriod + rank_);
    }
    call();
    std::int64_t wrong = 0;
    const std::size_t sum_of_ranks = size_ * (size_ - 1) / 2;
    for (std::size_t t = 0; t < tensors(); ++t) {
      std::size_t at = t;
      for (const float value : floats(outputs_[t])) {
        wrong += value == float(at++ % kPeriod * size_ + sum_of_ranks) ? 0 : 1;
      }
    }
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
    return wrong;
  }

 private:
  static std::span<float> floats(const TensorView& tensor) {
    return {static_cast<float*>(tensor.data), tensor.count()};
  }
  static TensorView view(const TensorView& tensor) {
    return TensorView::of(floats(tensor).data(), tensor.count());
  }

  std::size_t rank_;
  std::size_t size_;
  std::vector<TensorView> inputs_;
  std::vector<TensorView> outputs_;
};

double seconds_per_call(const std::function<void()>& call, int calls) {
  call();  // Otherwise each pays for the caches as its rival left them.
  MPI_Barrier(MPI_COMM_WORLD);
  const double start = MPI_Wtime();
  for (int i = 0; i < calls; ++i) call();
  double seconds = (MPI_Wtime() - start) / calls;
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

// The contestants take turns, so that a noisy moment hurts all alike.
Timings race(const Workload& workload, const std::map<std::string, std::function<void()>>& calls) {
  Timings timings;
  double slowest = 0;
  for (const auto& [name, call] : calls) {
    timings[name].wrong = workload.check(call);
    slowest = std::max(slowest, seconds_per_call(call, 1));
  }
  const int batch = std::max(1, int(kSecondsPerSample / slowest));
  const int samples =
      std::clamp(int(kSecondsPerContestant / (slowest * batch)) | 1, kFewestSamples, kMostSamples);
  std::map<std::string, std::vector<double>> seconds;
  for (int sample = 0; sample < samples; ++sample) {
    for (const auto& [name, call] : calls) seconds[name].push_back(seconds_per_call(call, batch));
  }
  for (const auto& [name, call] : calls) {
    std::sort(seconds[name].begin(), seconds[name].end());
    timings[name].microseconds = 1e6 * seconds[name][samples / 2];
    timings[name].wrong += workload.check(call);
  }
  return timings;
}

}  // namespace

std::string mpi_library() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string version = text.data();
  return version.substr(0, version.find_first_of(",\n"));
}

Timings time_allreduce(Communicator& communicator, std::size_t count, bool in_place) {
  const Workload workload(communicator, {count}, in_place);
  const auto ours = [&] {
    communicator.allreduce(workload.input(0), workload.output(0), {.op = ReduceOp::kSum});
  };
  return race(workload, {{"ringfuse", ours}, {"mpi", [&] { workload.reduce_with_mpi(); }}});
}

Timings time_gradients(Communicator& communicator, const std::vector<std::size_t>& counts) {
  const Workload workload(communicator, counts, true);
  const auto options = [](std::size_t t) {
    return ReduceOptions{.name = "gradient." + std::to_string(t), .op = ReduceOp::kSum};
  };
  const auto fused = [&] {
    std::vector<Handle> handles;
    for (std::size_t t = 0; t < workload.tensors(); ++t) {
      handles.push_back(
          communicator.allreduce_async(workload.input(t), workload.output(t), options(t)));
    }
    for (const Handle& handle : handles) handle.wait();
  };
  const auto unfused = [&] {
    for (std::size_t t = 0; t < workload.tensors(); ++t) {
      communicator.allreduce(workload.input(t), workload.output(t), options(t));
    }
  };
  return race(
      workload,
      {{"fused", fused}, {"unfused", unfused}, {"mpi", [&] { workload.reduce_with_mpi(); }}});
}

}  // namespace ringfuse::bench
