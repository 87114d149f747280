#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <optional>

#include "ringfuse/tensor.h"

namespace ringfuse::bindings {

namespace py = pybind11;

// DLPack's type codes.
enum class TypeCode : std::uint8_t {
  kInt = 0,
  kUInt = 1,
  kFloat = 2,
  kBFloat = 4,
  kComplex = 5,
  kBool = 6,
};

std::optional<DType> find_dtype(TypeCode code, std::size_t bits);

// As `__dlpack_device__` gives it.
std::pair<int, int> dlpack_device_of(const TensorView& tensor);

// Calls `__dlpack__`. A GPU array's library then puts the legacy default stream after its own work.
py::object request_capsule(py::handle array);

// Views the capsule's tensor, and holds `keeper`, which must keep the capsule alive.
TensorView import_capsule(py::handle capsule, bool writable, py::handle keeper);

// A capsule for a dense tensor that owns its memory.
py::capsule export_dlpack(const TensorView& tensor, bool versioned);

// Makes a legacy capsule of bytes say that they are bools, or the other way round.
void relabel_bytes(py::handle capsule, bool as_bools);

// For a library that numbers its GPUs otherwise than CUDA does: asks the driver where a capsule's
// memory is, and gives a legacy capsule another number.
int gpu_of_memory(py::handle capsule);
void relabel_gpu(py::handle capsule, int gpu);

// Views a torch tensor of real numbers on the host through `__dlpack_c_exchange_api__`, with no
// capsule. Nothing if this release of torch lacks that, or if `array` is anything else.
std::optional<TensorView> import_through_table(py::handle array);

}  // namespace ringfuse::bindings
