#include "cuda/sequence.h"

#include <algorithm>

#include "core/dtype.h"
#include "core/strided.h"

namespace ringfuse::cuda {
namespace {

// The tables count in 32 bits.
constexpr std::size_t kMostScalarsPerLaunch = std::size_t{1} << 30;

std::vector<Axis> scalar_axes(const TensorView& tensor) {
  std::vector<Axis> axes = merged_axes(tensor);
  if (is_complex(tensor.dtype)) {
    axes.insert(axes.begin(), {2, std::int64_t(size_of(scalar_of(tensor.dtype)))});
  }
  return axes;
}

// Launches a table each time that it is full.
template <class Entry>
class Launcher {
 public:
  Launcher(Api& api, Stream stream, const Conversion& conversion, std::byte* buffer,
           std::uint32_t scalars_per_block)
      : api_(api), stream_(stream), scalars_per_block_(scalars_per_block) {
    table_.conversion = conversion;
    table_.buffer = buffer;
  }

  void add(Entry entry) {
    entry.end_block = table_.blocks() + std::uint32_t(divide_up(entry.count, scalars_per_block_));
    table_.entries[table_.size++] = entry;
    if (table_.size == CopyTable<Entry>::kCapacity) flush();
  }

  void flush() {
    if (table_.size > 0) api_.launch(table_, stream_);
    table_.size = 0;
  }

 private:
  Api& api_;
  Stream stream_;
  std::uint32_t scalars_per_block_;
  CopyTable<Entry> table_{};
};

GeneralEntry general_entry(const TensorView& tensor, Range scalars, std::uint32_t position) {
  GeneralEntry entry{static_cast<std::byte*>(tensor.data), scalars.begin, position,
                     std::uint32_t(scalars.count)};
  for (const Axis& axis : scalar_axes(tensor)) {
    entry.extents[entry.axes] = std::uint64_t(axis.extent);
    entry.strides[entry.axes++] = axis.stride;
  }
  return entry;
}

}  // namespace

void Sequence::append(const TensorView& tensor, Range elements) {
  const std::size_t parts = is_complex(tensor.dtype) ? 2 : 1;
  if (elements.empty()) return;
  runs_.push_back(
      {&tensor, {parts * elements.begin, parts * elements.count}, aligned(all().end())});
}

void Sequence::copy(Api& api, Stream stream, const Conversion& conversion, Range part,
                    std::byte* buffer) const {
  const std::size_t tensor_size = size_of(conversion.tensor);
  const std::size_t wire_size = size_of(conversion.wire) * (conversion.halves ? 2 : 1);
  for (const Range slice : part.slices(kMostScalarsPerLaunch)) {
    std::byte* start = buffer + (slice.begin - part.begin) * wire_size;
    Launcher<DenseEntry> dense(api, stream, conversion, start,
                               dense_scalars_per_block(std::max(tensor_size, wire_size)));
    Launcher<GeneralEntry> general(api, stream, conversion, start, kGeneralScalarsPerBlock);
    for (const auto& [tensor, scalars, position] : runs_) {
      const std::size_t begin = std::max(position, slice.begin);
      const std::size_t end = std::min(position + scalars.count, slice.end());
      if (begin >= end || (tensor->data == nullptr && !conversion.packs)) continue;
      const Range wanted{scalars.begin + begin - position, end - begin};
      const auto at = std::uint32_t(begin - slice.begin);
      if (tensor->data != nullptr && has_dense_kernel(conversion) && is_dense(*tensor)) {
        dense.add({static_cast<std::byte*>(tensor->data) + wanted.begin * tensor_size, at,
                   std::uint32_t(wanted.count)});
      } else {
        general.add(general_entry(*tensor, wanted, at));
      }
    }
    dense.flush();
    general.flush();
  }
}

const char* obstacle_in(const TensorView& tensor) {
  auto offsets = reinterpret_cast<std::uintptr_t>(tensor.data);
  for (const std::int64_t stride : tensor.strides) offsets |= std::uintptr_t(stride);
  if (offsets % size_of(scalar_of(tensor.dtype)) != 0) return "is not aligned for its dtype";
  const bool too_many =
      tensor.strides.size() >= kMostAxes && scalar_axes(tensor).size() > kMostAxes;
  return too_many ? "has more than 8 strided dimensions" : nullptr;
}

}  // namespace ringfuse::cuda
