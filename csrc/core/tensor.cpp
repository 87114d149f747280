#include "ringfuse/tensor.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <new>
#include <stdexcept>

#include "core/strided.h"
#include "core/text.h"

namespace ringfuse {
namespace {

struct DTypeFacts {
  std::string_view name;
  std::size_t size;
};

constexpr std::array<DTypeFacts, 15> kDTypes{{
    {"bool", 1},
    {"int8", 1},
    {"uint8", 1},
    {"int16", 2},
    {"uint16", 2},
    {"int32", 4},
    {"uint32", 4},
    {"int64", 8},
    {"uint64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"complex64", 8},
    {"complex128", 16},
}};

constexpr std::size_t kCacheLine = 64;
constexpr std::size_t kHugePage = std::size_t{2} << 20;

}  // namespace

std::size_t size_of(DType dtype) { return kDTypes.at(std::size_t(dtype)).size; }

std::string_view name_of(DType dtype) { return kDTypes.at(std::size_t(dtype)).name; }

std::string_view name_of(ReduceOp op) {
  switch (op) {
    case ReduceOp::kAverage:
      return "Average";
    case ReduceOp::kSum:
      return "Sum";
    case ReduceOp::kAdasum:
      return "Adasum";
    case ReduceOp::kMin:
      return "Min";
    case ReduceOp::kMax:
      return "Max";
    case ReduceOp::kProduct:
      return "Product";
  }
  throw std::invalid_argument(cat("unknown reduce op ", int(op)));
}

std::size_t bytes_to_allocate(DType dtype, const std::vector<std::int64_t>& shape) {
  std::size_t bytes = size_of(dtype);
  for (const std::int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(bytes, std::size_t(extent), &bytes)) {
      throw std::invalid_argument(cat("cannot allocate a tensor of shape ", format_shape(shape)));
    }
  }
  return bytes;
}

TensorView TensorView::allocate(DType dtype, std::vector<std::int64_t> shape) {
  const std::size_t bytes = bytes_to_allocate(dtype, shape);
  // Page faults cost more than the collective that fills a large output, so ask for huge pages.
  const bool huge = bytes >= 2 * kHugePage;
  void* data = nullptr;
  if (posix_memalign(&data, huge ? kHugePage : kCacheLine, std::max<std::size_t>(bytes, 1)) != 0) {
    throw std::bad_alloc();
  }
  if (huge) madvise(data, bytes, MADV_HUGEPAGE);
  return {data, dtype, std::move(shape), {}, std::shared_ptr<void>(data, std::free)};
}

}  // namespace ringfuse
