#include <cuda.h>
#include <dlfcn.h>
#include <nvtx3/nvToolsExt.h>

#include <iomanip>
#include <map>
#include <mutex>
#include <vector>

#include "core/text.h"
#include "cuda/module/module_api.h"

namespace ringfuse::cuda {
namespace {

// The fusion buffer, and 128 MiB of freed results, so that most allgathers make no call to the
// driver.
constexpr std::uint64_t kPoolKeepsBytes = std::uint64_t{192} << 20;

// The runtime cannot put "no device" back on a thread: `cudaSetDevice(0)` would make a context on
// GPU 0 in every rank. The driver's stack of contexts can.
class Driver {
 public:
  static Driver& get() {
    static auto* const kDriver = new Driver;  // Never destroyed, like NCCL's library.
    return *kDriver;
  }

  void push(int gpu) { check(push_(context_of(gpu)), "cuCtxPushCurrent"); }

  void pop() {
    CUcontext popped = nullptr;
    pop_(&popped);
  }

  // The runtime's own call for this would make a context on GPU 0.
  int gpu_of(const void* memory) {
    int gpu = 0;
    check(attribute_(&gpu, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CUdeviceptr(memory)),
          "asking which GPU a tensor is on");
    return gpu;
  }

  // The current GPU's.
  cudaMemPool_t pool() {
    int gpu = 0;
    cuda::check(cudaGetDevice(&gpu), "cudaGetDevice");
    const std::lock_guard lock(mutex_);
    cudaMemPool_t& pool = pools_[gpu];
    if (pool != nullptr) return pool;
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = {cudaMemLocationTypeDevice, gpu};
    cuda::check(cudaMemPoolCreate(&pool, &properties), "cudaMemPoolCreate");
    std::uint64_t kept = kPoolKeepsBytes;
    cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept);
    return pool;
  }

 private:
  Driver() {
    int count = 0;
    cuda::check(cudaGetDeviceCount(&count), "cudaGetDeviceCount");  // It loads the driver.
    contexts_.resize(count);
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    const auto find = [&]<class Function>(Function*& function, const char* name) {
      function = reinterpret_cast<Function*>(dlsym(library, name));
    };
    find(device_, "cuDeviceGet");
    find(retain_, "cuDevicePrimaryCtxRetain");
    find(push_, "cuCtxPushCurrent_v2");
    find(pop_, "cuCtxPopCurrent_v2");
    find(attribute_, "cuPointerGetAttribute");
  }

  // The two interfaces give their errors the same numbers.
  static void check(CUresult result, const char* call) { cuda::check(cudaError_t(result), call); }

  CUcontext context_of(int gpu) {
    if (gpu < 0 || gpu >= int(contexts_.size())) {
      throw Error(cat("there is no GPU ", gpu, ": this process sees ", contexts_.size()));
    }
    const std::lock_guard lock(mutex_);
    if (contexts_[gpu] == nullptr) {
      CUdevice device = 0;
      check(device_(&device, gpu), "cuDeviceGet");
      check(retain_(&contexts_[gpu], device), "cuDevicePrimaryCtxRetain");
    }
    return contexts_[gpu];
  }

  decltype(&cuDeviceGet) device_ = nullptr;
  decltype(&cuDevicePrimaryCtxRetain) retain_ = nullptr;
  decltype(&cuCtxPushCurrent) push_ = nullptr;
  decltype(&cuCtxPopCurrent) pop_ = nullptr;
  decltype(&cuPointerGetAttribute) attribute_ = nullptr;
  std::mutex mutex_;
  std::vector<CUcontext> contexts_;
  std::map<int, cudaMemPool_t> pools_;
};

// While any thread captures a CUDA graph, calls such as `cudaEventQuery` would spoil it, even from
// other threads, unless those are in the relaxed mode.
thread_local int entered = 0;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeRelaxed;

cudaEvent_t raw(Event event) { return reinterpret_cast<cudaEvent_t>(event); }

std::string advice_for(cudaError_t result) {
  switch (result) {
    case cudaErrorMemoryAllocation:
      return kOutOfMemoryAdvice;
    case cudaErrorInsufficientDriver:
      return cat("Install an NVIDIA driver for CUDA ", CUDART_VERSION / 1000,
                 ", or reinstall Ringfuse with the toolkit that matches the driver.");
    case cudaErrorNoDevice:
      return "Check nvidia-smi and CUDA_VISIBLE_DEVICES.";
    case cudaErrorNoKernelImageForDevice:
      return "Reinstall Ringfuse with CUDAARCHS=native.";
    default:
      return "";
  }
}

}  // namespace

void check(cudaError_t result, const char* call) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it again.
  const std::string advice = advice_for(result);
  throw Error(
      cat(call, " failed: ", cudaGetErrorString(result), advice.empty() ? "" : ". ", advice));
}

int ModuleApi::gpu_count() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "cudaGetDeviceCount");
  return count;
}

std::string ModuleApi::identity_of(int gpu) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, gpu), "cudaGetDeviceProperties");
  std::ostringstream text;
  text << properties.name << ' ' << std::hex << std::setfill('0');
  for (const char byte : properties.uuid.bytes) text << std::setw(2) << int(std::uint8_t(byte));
  return text.str();
}

int ModuleApi::gpu_of(const void* memory) { return Driver::get().gpu_of(memory); }

void ModuleApi::enter(int gpu) {
  Driver::get().push(gpu);
  if (entered++ == 0) cudaThreadExchangeStreamCaptureMode(&capture_mode);
}

void ModuleApi::leave() noexcept {  // NOLINT(bugprone-exception-escape): enter loaded the driver
  if (--entered == 0) cudaThreadExchangeStreamCaptureMode(&capture_mode);
  Driver::get().pop();
}

Stream ModuleApi::create_stream() {
  load_kernels();
  int lowest = 0;
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "cudaDeviceGetStreamPriorityRange");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest),
        "cudaStreamCreateWithPriority");
  return stream;
}

void ModuleApi::destroy_stream(Stream stream) noexcept { cudaStreamDestroy(raw(stream)); }

bool ModuleApi::is_capturing(Stream stream) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(raw(stream), &status), "cudaStreamIsCapturing");
  return status != cudaStreamCaptureStatusNone;
}

Event ModuleApi::create_event(bool timed) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, timed ? cudaEventDefault : cudaEventDisableTiming),
        "cudaEventCreateWithFlags");
  return reinterpret_cast<Event>(event);
}

void ModuleApi::destroy_event(Event event) noexcept { cudaEventDestroy(raw(event)); }

void ModuleApi::record(Event event, Stream stream) {
  check(cudaEventRecord(raw(event), raw(stream)), "cudaEventRecord");
}

void ModuleApi::wait(Stream stream, Event event) {
  check(cudaStreamWaitEvent(raw(stream), raw(event), 0), "cudaStreamWaitEvent");
}

bool ModuleApi::has_happened(Event event) {
  const cudaError_t result = cudaEventQuery(raw(event));
  if (result != cudaErrorNotReady) check(result, "cudaEventQuery");
  return result == cudaSuccess;
}

double ModuleApi::seconds_between(Event begin, Event end) {
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, raw(begin), raw(end)), "cudaEventElapsedTime");
  return milliseconds / 1e3;
}

void* ModuleApi::allocate(std::size_t bytes, Stream stream) {
  void* memory = nullptr;
  check(cudaMallocFromPoolAsync(&memory, bytes, Driver::get().pool(), raw(stream)),
        cat("allocating ", bytes, " bytes").c_str());
  return memory;
}

void ModuleApi::release(void* memory, Stream stream) noexcept {
  cudaFreeAsync(memory, raw(stream));
}

void ModuleApi::begin_range(const std::string& name) { nvtxRangePushA(name.c_str()); }

void ModuleApi::end_range() noexcept { nvtxRangePop(); }

}  // namespace ringfuse::cuda

ringfuse::cuda::Api* ringfuse_cuda_api() {
  static auto* const kApi = new ringfuse::cuda::ModuleApi;
  return kApi;
}
