#include "bindings/arrays/dlpack.h"

#include <algorithm>
#include <array>
#include <string>

#include "bindings/interpreter.h"
#include "cuda/api.h"

namespace ringfuse::bindings {
namespace {

// DLPack 1.0's ABI, declared here because distributions still ship headers that predate it.
struct DlTensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_id;
  std::int32_t ndim;
  TypeCode code;
  std::uint8_t bits;
  std::uint16_t lanes;
  std::int64_t* shape;
  std::int64_t* strides;  // In elements; null means dense.
  std::uint64_t byte_offset;
};

struct LegacyTensor {
  static constexpr const char* kCapsule = "dltensor";
  DlTensor tensor;
  void* context;
  void (*deleter)(LegacyTensor*);
};

struct VersionedTensor {
  static constexpr const char* kCapsule = "dltensor_versioned";
  std::uint32_t major = 1;
  std::uint32_t minor = 0;
  void* context;
  void (*deleter)(VersionedTensor*);
  std::uint64_t flags;
  DlTensor tensor;
};

// From DLPack 1.2 on.
struct ExchangeTable {
  static constexpr const char* kCapsule = "dlpack_exchange_api";
  std::uint32_t major;
  std::uint32_t minor;
  void* older_table;
  std::array<void*, 3> functions_for_managed_tensors;
  int (*describe)(void* array, DlTensor* tensor);  // May be null.
};

constexpr std::int32_t kCpu = 1;
constexpr std::int32_t kCuda = 2;
constexpr std::int32_t kPinnedHostMemory = 3;
constexpr std::int32_t kManagedMemory = 13;
constexpr std::uint64_t kReadOnlyFlag = 1;
constexpr std::uint64_t kCopiedFlag = 2;

bool is_gpu(std::int32_t device_type) {
  return device_type == kCuda || device_type == kManagedMemory;
}

// By `DType`.
constexpr std::array kTypeCodes{
    TypeCode::kBool,   TypeCode::kInt,   TypeCode::kUInt,  TypeCode::kInt,     TypeCode::kUInt,
    TypeCode::kInt,    TypeCode::kUInt,  TypeCode::kInt,   TypeCode::kUInt,    TypeCode::kFloat,
    TypeCode::kBFloat, TypeCode::kFloat, TypeCode::kFloat, TypeCode::kComplex, TypeCode::kComplex};

template <class Managed>
Managed* contents(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, Managed::kCapsule) == 0) return nullptr;
  return static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::kCapsule));
}

const DlTensor& unwrap(py::handle capsule, bool writable) {
  if (const auto* legacy = contents<LegacyTensor>(capsule.ptr())) return legacy->tensor;
  const auto* versioned = contents<VersionedTensor>(capsule.ptr());
  if (versioned == nullptr || versioned->major != 1) {
    throw py::type_error("the array's __dlpack__ did not return a DLPack 1 capsule");
  }
  if (writable && (versioned->flags & (kReadOnlyFlag | kCopiedFlag)) != 0) {
    throw py::value_error("an in-place operation cannot write to a read-only array");
  }
  return versioned->tensor;
}

// A view of such a tensor needs no strides, which saves allocations on every call.
bool is_row_major(const DlTensor& tensor) {
  std::int64_t expected = 1;
  for (int d = tensor.ndim; d-- > 0 && tensor.strides != nullptr; expected *= tensor.shape[d]) {
    if (tensor.strides[d] != expected) return false;
  }
  return true;
}

TensorView view_of(const DlTensor& tensor) {
  const bool on_gpu = is_gpu(tensor.device_type);
  if (!on_gpu && tensor.device_type != kCpu && tensor.device_type != kPinnedHostMemory) {
    throw py::value_error("the tensor is on a device (DLPack device type " +
                          std::to_string(tensor.device_type) +
                          "), and Ringfuse takes CPU and CUDA tensors only");
  }
  const std::optional<DType> dtype = find_dtype(tensor.code, tensor.bits);
  if (!dtype || tensor.lanes != 1) {
    throw py::value_error("unsupported dtype: DLPack type code " +
                          std::to_string(int(tensor.code)) + " with " +
                          std::to_string(tensor.bits) + " bits");
  }
  TensorView view{static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
                  *dtype,
                  {tensor.shape, tensor.shape + tensor.ndim}};
  const bool strided = !is_row_major(tensor);
  for (int d = 0; d < tensor.ndim && strided; ++d) {
    // Some releases of CuPy give negative strides that are right only once this has wrapped.
    view.strides.push_back(std::int64_t(std::uint64_t(tensor.strides[d]) * (tensor.bits / 8)));
  }
  if (on_gpu) view.gpu = tensor.device_id;
  // DLPack says that managed memory is on device 0, wherever it is.
  if (tensor.device_type == kManagedMemory && tensor.data != nullptr) {
    view.gpu = cuda::load_api()->gpu_of(tensor.data);
  }
  return view;
}

// The way into the tensors of one type.
struct TensorAccess {
  py::object type;
  const ExchangeTable* table = nullptr;
  py::object is_neg;   // DLPack would lose a lazy sign.
  py::object storage;  // It owns the memory, and the tensor can be given another.
};

// Remembers the last type. Only torch's are let through: the table does not say what is read-only.
const TensorAccess& access_for(py::handle array) {
  static auto* const last = new TensorAccess;  // Never destroyed: Python may be gone by then.
  const py::handle type = py::type::handle_of(array);
  if (last->type.is(type)) return *last;
  TensorAccess found{py::reinterpret_borrow<py::object>(type), nullptr,
                     py::getattr(type, "is_neg", py::none()),
                     py::getattr(type, "untyped_storage", py::none())};
  const py::object capsule = py::getattr(type, "__dlpack_c_exchange_api__", py::none());
  const auto* table = contents<ExchangeTable>(capsule.ptr());
  if (table != nullptr && table->major == 1 && table->describe != nullptr &&
      !found.is_neg.is_none())
    found.table = table;
  std::swap(*last, found);
  return *last;
}

template <class Managed>
py::capsule make_capsule(const TensorView& tensor) {
  struct Export {
    Managed managed;
    TensorView view;
  };
  auto* exported = new Export{{}, tensor};
  std::vector<std::int64_t>& shape = exported->view.shape;
  std::vector<std::int64_t>& strides = exported->view.strides;
  strides.assign(shape.size(), 1);
  for (std::size_t d = shape.size(); d-- > 1;) strides[d - 1] = strides[d] * shape[d];
  const auto [device_type, device_id] = dlpack_device_of(tensor);
  exported->managed.tensor = {tensor.data,
                              device_type,
                              device_id,
                              std::int32_t(shape.size()),
                              kTypeCodes.at(std::size_t(tensor.dtype)),
                              std::uint8_t(8 * size_of(tensor.dtype)),
                              1,
                              shape.data(),
                              strides.data(),
                              0};
  exported->managed.context = exported;
  exported->managed.deleter = [](Managed* self) { delete static_cast<Export*>(self->context); };
  // A consumer renames the capsule when it takes the tensor over.
  return py::capsule(&exported->managed, Managed::kCapsule, [](PyObject* capsule) {
    if (auto* unclaimed = contents<Managed>(capsule)) unclaimed->deleter(unclaimed);
  });
}

}  // namespace

std::optional<DType> find_dtype(TypeCode code, std::size_t bits) {
  for (std::size_t i = 0; i < kTypeCodes.size(); ++i) {
    if (kTypeCodes[i] == code && 8 * size_of(DType(i)) == bits) return DType(i);
  }
  return std::nullopt;
}

std::pair<int, int> dlpack_device_of(const TensorView& tensor) {
  return tensor.gpu == kHost ? std::pair(kCpu, 0) : std::pair(kCuda, tensor.gpu);
}

py::object request_capsule(py::handle array) {
  const py::object request = array.attr("__dlpack__");
  py::dict options;
  // By the standard, leaving the stream out means the same, but not every library takes it so.
  const py::object device = py::getattr(array, "__dlpack_device__", py::none());
  if (!device.is_none() && is_gpu(py::int_(py::tuple(device())[0]))) options["stream"] = 1;
  try {
    return request(py::arg("max_version") = py::make_tuple(1, 0), **options);
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return request(**options);  // A producer from before DLPack 1.0.
}

// The capsule is left unclaimed, so that dropping it runs the producer's deleter.
TensorView import_capsule(py::handle capsule, bool writable, py::handle keeper) {
  const DlTensor& tensor = unwrap(capsule, writable);
  TensorView view = view_of(tensor);
  view.owner = hold(py::reinterpret_borrow<py::object>(keeper), view.gpu != kHost);
  return view;
}

std::optional<TensorView> import_through_table(py::handle array) {
  if (PyTuple_CheckExact(array.ptr())) return std::nullopt;
  const TensorAccess access = access_for(array);
  if (access.table == nullptr) return std::nullopt;
  const auto negated =
      py::reinterpret_steal<py::object>(PyObject_CallOneArg(access.is_neg.ptr(), array.ptr()));
  DlTensor tensor{};
  if (negated.ptr() != Py_False || access.table->describe(array.ptr(), &tensor) != 0) {
    PyErr_Clear();  // The usual way will say it better.
    return std::nullopt;
  }
  if (tensor.device_type != kCpu || tensor.code == TypeCode::kComplex) return std::nullopt;
  if (tensor.data == nullptr) return std::nullopt;  // Empty, or zeros that have no memory.
  TensorView view = view_of(tensor);
  PyObject* storage = PyObject_CallOneArg(access.storage.ptr(), array.ptr());
  if (storage == nullptr) throw py::error_already_set();
  view.owner = hold(py::reinterpret_steal<py::object>(storage));
  return view;
}

void relabel_bytes(py::handle capsule, bool as_bools) {
  auto* managed = contents<LegacyTensor>(capsule.ptr());
  if (managed == nullptr || managed->tensor.bits != 8)
    throw py::type_error("expected a capsule of bytes");
  managed->tensor.code = as_bools ? TypeCode::kBool : TypeCode::kUInt;
}

int gpu_of_memory(py::handle capsule) {
  return cuda::load_api()->gpu_of(unwrap(capsule, false).data);
}

void relabel_gpu(py::handle capsule, int gpu) {
  auto* managed = contents<LegacyTensor>(capsule.ptr());
  if (managed == nullptr || !is_gpu(managed->tensor.device_type))
    throw py::type_error("expected a capsule of a GPU's memory");
  managed->tensor.device_id = gpu;
}

py::capsule export_dlpack(const TensorView& tensor, bool versioned) {
  return versioned ? make_capsule<VersionedTensor>(tensor) : make_capsule<LegacyTensor>(tensor);
}

}  // namespace ringfuse::bindings
