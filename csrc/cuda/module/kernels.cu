// The kernels' shells. Their logic is in cuda/kernels, where the CPU can run it too.
#include "cuda/module/module_api.h"

namespace ringfuse::cuda {
namespace {

// Without `__grid_constant__`, each thread would copy the table before it could index it.
template <class From, class To>
__global__ void __launch_bounds__(kThreadsPerBlock)
    dense_copy(const __grid_constant__ DenseCopy table) {
  run_dense_copy<From, To>(table, blockIdx.x, threadIdx.x);
}

__global__ void __launch_bounds__(kThreadsPerBlock)
    general_copy(const __grid_constant__ GeneralCopy table) {
  run_general_copy(table, blockIdx.x, threadIdx.x);
}

// Adds up in a fixed order, so that a run repeats bit for bit.
template <class Real>
__global__ void __launch_bounds__(kThreadsPerBlock) adasum_measure(const AdasumStep step) {
  __shared__ double memory[kThreadsPerBlock * 3];
  auto* sums = reinterpret_cast<AdasumDots*>(memory);
  sums[threadIdx.x] =
      step.measure<Real>(blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
  for (unsigned distance = kThreadsPerBlock / 2; distance > 0; distance /= 2) {
    __syncthreads();
    if (threadIdx.x < distance) sums[threadIdx.x] += sums[threadIdx.x + distance];
  }
  if (threadIdx.x == 0) step.dots[blockIdx.x] = sums[0];
}

template <class Real>
__global__ void __launch_bounds__(kThreadsPerBlock) adasum_combine(const AdasumStep step) {
  step.combine<Real>(blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
}

template <class Work>
void start(void (*kernel)(Work), const Work& work, Stream stream) {
  void* arguments[] = {const_cast<Work*>(&work)};
  check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), work.blocks(), kThreadsPerBlock,
                         arguments, 0, raw(stream)),
        "cudaLaunchKernel");
}

template <class Work>
void load(void (*kernel)(Work)) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)),
        "loading Ringfuse's kernels");
}

using DenseKernel = void (*)(DenseCopy);

DenseKernel dense_kernel_for(const Conversion& conversion) {
  DenseKernel kernel = nullptr;
  visit_dense_types(conversion,
                    [&](auto from, auto to) { kernel = dense_copy<decltype(from), decltype(to)>; });
  return kernel;
}

}  // namespace

void ModuleApi::launch(const DenseCopy& table, Stream stream) {
  start(dense_kernel_for(table.conversion), table, stream);
}

void ModuleApi::launch(const GeneralCopy& table, Stream stream) {
  start(general_copy, table, stream);
}

void ModuleApi::launch(const AdasumStep& step, Stream stream) {
  if (step.dots != nullptr) {
    start(step.doubles ? adasum_measure<double> : adasum_measure<float>, step, stream);
  }
  start(step.doubles ? adasum_combine<double> : adasum_combine<float>, step, stream);
}

void load_kernels() {
  constexpr std::array kFloats{DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};
  for (const DType from : kFloats) {
    load(dense_kernel_for({from, from}));
    for (const DType to : kFloats) {
      const DenseKernel kernel = dense_kernel_for({from, to, true, false, 1, 2});
      if (kernel != nullptr) load(kernel);
    }
  }
  load(dense_kernel_for({DType::kUInt8, DType::kUInt8}));
  load(general_copy);
  for (const auto kernel : {adasum_measure<float>, adasum_measure<double>, adasum_combine<float>,
                            adasum_combine<double>}) {
    load(kernel);
  }
}

}  // namespace ringfuse::cuda
