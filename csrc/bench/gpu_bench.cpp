#include "bench/gpu_bench.h"

#include <cuda_runtime_api.h>

#include <cmath>

#include "bench/gradients.h"
#include "cuda/format.h"
#include "cuda/sequence.h"

namespace ringfuse::bench {
namespace {

void require(cudaError_t result) {
  if (result != cudaSuccess) throw Error(cudaGetErrorString(result));
}

template <class T>
T combined(Communicator& communicator, T value, ReduceOp op) {
  communicator.allreduce(TensorView::of(&value, 1), TensorView::of(&value, 1), {.op = op});
  return value;
}

}  // namespace

class GpuBench::Workload final : public Course {
 public:
  // The outputs are to hold the sum over `ranks` ranks, of which this is `rank`.
  Workload(GpuBench& bench, const std::vector<std::size_t>& counts, bool in_place, int rank,
           int ranks)
      : bench_(bench), rank_(rank), ranks_(ranks) {
    for (const std::size_t count : counts) {
      inputs.push_back(allocate(count));
      outputs.push_back(in_place ? inputs.back() : allocate(count));
    }
  }

  Workload(GpuBench& bench, const std::vector<std::size_t>& counts, bool in_place)
      : Workload(bench, counts, in_place, bench.communicator_.rank(), bench.communicator_.size()) {}

  // The views own nothing, as `cudaFree` would stall whichever thread dropped them last.
  TensorView allocate(std::size_t count) {
    void* data = nullptr;
    require(cudaMalloc(&data, count * sizeof(float)));
    memory_.emplace_back(data, cudaFree);
    return {data, DType::kFloat32, {std::int64_t(count)}, {}, {}, bench_.gpu_, bench_.stream_};
  }

  [[nodiscard]] std::int64_t check(const Call& call) const override {
    std::vector<float> values;
    for (std::size_t t = 0; t < inputs.size(); ++t) {
      values.resize(inputs[t].count());
      for (std::size_t i = 0; i < values.size(); ++i) values[i] = input_value(t, i, rank_);
      require(cudaMemset(outputs[t].data, 0xff, outputs[t].bytes()));
      require(cudaMemcpy(inputs[t].data, values.data(), inputs[t].bytes(), cudaMemcpyDefault));
    }
    require(cudaDeviceSynchronize());
    call();
    finish();
    std::int64_t wrong = 0;
    for (std::size_t t = 0; t < outputs.size(); ++t) {
      values.resize(outputs[t].count());
      require(cudaMemcpy(values.data(), outputs[t].data, outputs[t].bytes(), cudaMemcpyDefault));
      for (std::size_t i = 0; i < values.size(); ++i)
        wrong += std::abs(values[i] * divisor - summed_value(t, i, ranks_)) < 0.25F ? 0 : 1;
    }
    return combined(bench_.communicator_, wrong, ReduceOp::kSum);
  }

  [[nodiscard]] double slowest(double seconds) const override {
    return combined(bench_.communicator_, seconds, ReduceOp::kMax);
  }

  void finish() const override {
    require(cudaStreamSynchronize(static_cast<cudaStream_t>(bench_.stream_)));
  }

  std::vector<TensorView> inputs;
  std::vector<TensorView> outputs;
  float divisor = 1;  // Of an average, which may be off in its last place.

 private:
  GpuBench& bench_;
  int rank_;
  int ranks_;
  std::vector<std::shared_ptr<void>> memory_;
};

GpuBench::GpuBench(Communicator& communicator)
    : communicator_(communicator), gpu_(communicator.local_rank() % api_->gpu_count()) {
  require(cudaSetDevice(gpu_));
  stream_ = api_->create_stream();
  // Ringfuse goes first, since it explains what would make NCCL fail.
  const Workload first(*this, {1}, true);
  communicator_.allreduce_async(first.inputs[0], first.outputs[0]).synchronize();
  cuda::CommId id = communicator.rank() == 0 ? api_->create_comm_id() : cuda::CommId();
  const TensorView bytes = TensorView::of(id.data(), id.size());
  communicator_.broadcast(bytes, bytes, 0);
  comm_ = api_->create_comm(id, communicator.size(), communicator.rank(), true);
}

GpuBench::~GpuBench() {
  api_->abort(comm_);
  api_->destroy_stream(stream_);
}

std::string GpuBench::describe() const {
  const std::string identity = api_->identity_of(gpu_);
  return "NCCL " + std::to_string(api_->nccl_version()) + " on " +
         identity.substr(0, identity.rfind(' '));
}

void GpuBench::reduce_with_nccl(const Workload& workload, ReduceOp op) {
  for (std::size_t t = 0; t < workload.inputs.size(); ++t) {
    api_->allreduce(workload.inputs[t].data, workload.outputs[t].data, workload.inputs[t].count(),
                    {DType::kFloat32, op}, comm_, stream_);
  }
}

Timings GpuBench::time_allreduce(std::size_t count, bool in_place, bool average) {
  Workload workload(*this, {count}, in_place);
  if (average) workload.divisor = float(communicator_.size());
  const ReduceOptions options{.op = average ? ReduceOp::kAverage : ReduceOp::kSum};
  const auto ours = [&] {
    communicator_.allreduce(workload.inputs[0], workload.outputs[0], options);
  };
  return race(workload,
              {{"ringfuse", ours}, {"nccl", [&] { reduce_with_nccl(workload, options.op); }}});
}

Timings GpuBench::time_gradients(const std::vector<std::size_t>& counts) {
  const Workload workload(*this, counts, true);
  std::map<std::string, Call> calls = gradient_calls(communicator_, workload.inputs);
  calls["grouped"] = [&] {
    communicator_.grouped_allreduce(workload.inputs, workload.outputs, {.op = ReduceOp::kSum});
  };
  calls["nccl"] = [&] { reduce_with_nccl(workload, ReduceOp::kSum); };
  return race(workload, calls);
}

Timings GpuBench::time_packing(const std::vector<std::size_t>& counts) {
  Workload workload(*this, counts, false, 0, 1);
  cuda::Sequence inputs;
  cuda::Sequence outputs;
  for (std::size_t t = 0; t < counts.size(); ++t) {
    inputs.append(workload.inputs[t], {0, counts[t]});
    outputs.append(workload.outputs[t], {0, counts[t]});
  }
  const TensorView buffer = workload.allocate(inputs.all().count);
  const TensorView other = workload.allocate(inputs.all().count);
  std::map<std::string, Call> calls{
      {"copy", [&] {
         require(cudaMemcpyAsync(other.data, buffer.data, buffer.bytes(), cudaMemcpyDeviceToDevice,
                                 static_cast<cudaStream_t>(stream_)));
       }}};
  const auto copying = [&](const cuda::Sequence& tensors, cuda::Conversion conversion) {
    return [&, conversion] {
      tensors.copy(*api_, stream_, conversion, tensors.all(), static_cast<std::byte*>(buffer.data));
    };
  };
  std::int64_t wrong = 0;
  for (const auto& [suffix, wire] : {std::pair("", DType::kFloat32), {"_fp16", DType::kFloat16}}) {
    const auto format =
        cuda::Format::for_reducing(DType::kFloat32, wire, {.prescale = 2, .postscale = 0.5}, 1);
    const Call& pack = calls[std::string("pack") + suffix] = copying(inputs, format.pack);
    const Call& unpack = calls[std::string("unpack") + suffix] = copying(outputs, format.unpack);
    wrong += workload.check([&] {
      pack();
      unpack();
    });
  }
  // Only a round trip has a result to check.
  Timings timings = race(workload, calls);
  for (auto& [name, timing] : timings) timing.second = name == "unpack" ? wrong : 0;
  return timings;
}

}  // namespace ringfuse::bench
