#include "bindings/arrays/digests.h"

#include <array>
#include <cstring>
#include <optional>
#include <string_view>

#include "bindings/arrays/arrays.h"
#include "bindings/interpreter.h"
#include "core/hash.h"

namespace ringfuse::bindings {
namespace {

// Of the element at `index` in row-major order.
std::string_view bytes_at(const TensorView& tensor, std::int64_t index) {
  const std::size_t element = size_of(tensor.dtype);
  std::int64_t offset = tensor.strides.empty() ? index * std::int64_t(element) : 0;
  for (std::size_t d = tensor.strides.size(); d-- > 0; index /= tensor.shape[d]) {
    offset += index % tensor.shape[d] * tensor.strides[d];
  }
  return {static_cast<const char*>(tensor.data) + offset, element};
}

// A hash of a few elements of each tensor on the host, spread over it.
std::uint32_t sample_digest(const py::iterable& arrays, const py::function& export_one) {
  constexpr std::int64_t kSamples = 16;
  Hash hash;
  for (const py::handle array : arrays) {
    std::optional<TensorView> direct = import_directly(array, false);
    const TensorView tensor = direct ? *std::move(direct) : import_array(export_one(array), false);
    const auto count = std::int64_t(tensor.gpu == kHost ? tensor.count() : 0);
    const std::int64_t step = (count / kSamples) | 1;  // Odd, so as not to stay in one column.
    for (std::int64_t at = 0; at < count; at += step) hash.add(bytes_at(tensor, at));
  }
  return std::uint32_t(hash.value());
}

// Eight hashes take turns, since each step of one has to wait for its last.
std::uint64_t whole_digest(const TensorView& tensor) {
  if (tensor.gpu != kHost || (tensor.count() > 1 && !tensor.strides.empty())) {
    throw py::value_error("expected a contiguous tensor on the CPU");
  }
  std::string_view bytes(static_cast<const char*>(tensor.data), tensor.bytes());
  std::array<Hash, 8> lanes;
  std::array<std::uint64_t, lanes.size()> words{};
  for (; bytes.size() >= sizeof words; bytes.remove_prefix(sizeof words)) {
    std::memcpy(words.data(), bytes.data(), sizeof words);
    for (std::size_t i = 0; i < lanes.size(); ++i) lanes[i].add(words[i]);
  }
  Hash hash;
  for (const Hash& lane : lanes) hash.add(lane.value());
  return hash.add(bytes).value();
}

}  // namespace

void bind_digests(py::module_& module) {
  module.def("sample_digest", [](const py::iterable& arrays, const py::function& export_one) {
    return then_release([&] { return sample_digest(arrays, export_one); });
  });
  module.def("whole_digest", [](py::handle array) {
    return then_release([&] { return whole_digest(import_array(array, false)); });
  });
}

}  // namespace ringfuse::bindings
