#include "bench/allreduce_bench.h"

#include <algorithm>
#include <span>

#include "bench/gradients.h"
#include "transport/mpi_library.h"

namespace ringfuse::bench {
namespace {

class Workload final : public Course {
 public:
  Workload(const Communicator& communicator, const std::vector<std::size_t>& counts, bool in_place)
      : rank_(communicator.rank()), size_(communicator.size()) {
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
      mpi_.sum_floats(inputs_[t].data, outputs_[t].data, int(outputs_[t].shape[0]));
    }
  }

  [[nodiscard]] double slowest(double seconds) const override { return mpi_.largest_of(seconds); }

  [[nodiscard]] std::int64_t check(const Call& call) const override {
    for (std::size_t t = 0; t < tensors(); ++t) {
      std::fill_n(floats(outputs_[t]).data(), outputs_[t].count(), -1.F);
      std::size_t at = 0;
      for (float& value : floats(inputs_[t])) value = input_value(t, at++, rank_);
    }
    call();
    std::int64_t wrong = 0;
    for (std::size_t t = 0; t < tensors(); ++t) {
      std::size_t at = 0;
      for (const float value : floats(outputs_[t]))
        wrong += value == summed_value(t, at++, size_) ? 0 : 1;
    }
    return std::int64_t(mpi_.sum_of(double(wrong)));
  }

 private:
  static std::span<float> floats(const TensorView& tensor) {
    return {static_cast<float*>(tensor.data), tensor.count()};
  }
  static TensorView view(const TensorView& tensor) {
    return TensorView::of(floats(tensor).data(), tensor.count());
  }

  const MpiModule& mpi_ = load_mpi();
  int rank_;
  int size_;
  std::vector<TensorView> inputs_;
  std::vector<TensorView> outputs_;
};

}  // namespace

std::string mpi_library() {
  const std::string version = load_mpi().library_version();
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
  std::vector<TensorView> tensors;
  for (std::size_t t = 0; t < workload.tensors(); ++t) tensors.push_back(workload.input(t));
  std::map<std::string, Call> calls = gradient_calls(communicator, tensors);
  calls["mpi"] = [&] { workload.reduce_with_mpi(); };
  return race(workload, calls);
}

}  // namespace ringfuse::bench
