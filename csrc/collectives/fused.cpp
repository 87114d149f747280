#include "collectives/fused.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/identity.h"
#include "core/strided.h"
#include "kernels/convert.h"
#include "kernels/copy.h"
#include "kernels/reduce.h"

namespace ringfuse {
namespace {

// Where a strided tensor's elements wait to be converted.
using Stage = std::array<double, 512>;

std::byte* address_of(const TensorView& dense, std::size_t index) {
  return static_cast<std::byte*>(dense.data) + index * size_of(dense.dtype);
}

void read_converted(const TensorView& tensor, Range range, DType dtype, std::byte* to,
                    double scale) {
  if (is_dense(tensor)) {
    return convert(tensor.dtype, address_of(tensor, range.begin), dtype, to, range.count, scale);
  }
  Stage stage;  // NOLINT(*-member-init): written before it is read
  auto* staged = reinterpret_cast<std::byte*>(stage.data());
  for (const Range slice : range.slices(stage.size())) {
    copy_from_strided(tensor, slice, staged);
    convert(tensor.dtype, staged, dtype, to, slice.count, scale);
    to += slice.count * size_of(dtype);
  }
}

void write_converted(const TensorView& tensor, Range range, DType dtype, const std::byte* from) {
  if (is_dense(tensor)) {
    return convert(dtype, from, tensor.dtype, address_of(tensor, range.begin), range.count);
  }
  Stage stage;  // NOLINT(*-member-init): written before it is read
  auto* staged = reinterpret_cast<std::byte*>(stage.data());
  for (const Range slice : range.slices(stage.size())) {
    convert(dtype, from, tensor.dtype, staged, slice.count);
    copy_to_strided(tensor, slice, staged);
    from += slice.count * size_of(dtype);
  }
}

}  // namespace

void Fused::append(const TensorView& tensor, Range elements) {
  if (elements.empty()) return;
  if (tensor.data != nullptr && tensor.dtype == dtype_ && is_dense(tensor)) {
    return append(address_of(tensor, elements.begin), elements.count);
  }
  add({{count_, elements.count}, nullptr, &tensor, elements.begin});
}

void Fused::append(std::byte* dense, std::size_t count) {
  if (count > 0) add({{count_, count}, dense, nullptr, 0});
}

void Fused::add(const Piece& piece) {
  if (count_ == 0) {
    first_ = piece;
  } else if (several_.empty()) {
    several_ = {first_, piece};
  } else {
    several_.push_back(piece);
  }
  count_ += piece.range.count;
}

void Fused::pad(std::size_t count) {
  static const auto* const nothing = new TensorView;  // A progress thread may outlive statics.
  append(*nothing, {0, count});
}

const Fused::Piece* Fused::piece_at(std::size_t index) const {
  return &*std::ranges::partition_point(
      pieces(), [&](const Piece& piece) { return piece.range.end() <= index; });
}

// Calls `visit(piece, elements of its array or tensor, byte offset into the range)`.
template <class Visit>
void Fused::for_each_piece(Range range, Visit visit) const {
  if (range.empty()) return;
  const Piece* piece = piece_at(range.begin);
  for (std::size_t at = range.begin; at < range.end(); at = (piece++)->range.end()) {
    const Range inside{piece->first + at - piece->range.begin,
                       std::min(range.end(), piece->range.end()) - at};
    visit(*piece, inside, (at - range.begin) * element_);
  }
}

Fused Fused::part(Range range) const {
  Fused part(dtype_, scale_, op_);
  for_each_piece(range, [&](const Piece& piece, Range inside, std::size_t /*offset*/) {
    if (piece.dense == nullptr) return part.append(*piece.tensor, inside);
    part.append(piece.dense + inside.begin * element_, inside.count);
  });
  return part;
}

bool Fused::drops_writes() const {
  return std::ranges::any_of(pieces(), [](const Piece& piece) {
    return piece.dense == nullptr && piece.tensor->data == nullptr;
  });
}

std::vector<std::span<std::byte>> Fused::runs() const {
  std::vector<std::span<std::byte>> runs;
  for (const Piece& piece : pieces()) {
    if (piece.dense == nullptr || scale_ != 1) return {};
    runs.emplace_back(piece.dense, piece.range.count * element_);
  }
  return runs;
}

void Fused::fill_with_identity(std::byte* to, std::size_t count) const {
  const std::uint64_t bits = identity_bits(dtype_, op_);
  std::memset(to, 0, count * element_);
  for (std::size_t i = 0; i < count && bits != 0; ++i) {
    std::memcpy(to + i * element_, &bits, element_);
  }
}

void Fused::gather(Range range, std::byte* to) const {
  for_each_piece(range, [&](const Piece& piece, Range inside, std::size_t offset) {
    std::byte* target = to + offset;
    const std::byte* source = target;
    if (piece.dense != nullptr) {
      source = piece.dense + inside.begin * element_;
    } else if (piece.tensor->data == nullptr) {
      return fill_with_identity(target, inside.count);
    } else if (piece.tensor->dtype != dtype_) {
      return read_converted(*piece.tensor, inside, dtype_, target, scale_);
    } else {
      copy_from_strided(*piece.tensor, inside, target);
    }
    if (scale_ != 1) {
      reduce({.dtype = dtype_, .scale = scale_}, {&source, 1}, target, inside.count);
    } else if (source != target) {
      copy_bytes(target, source, inside.count * element_);
    }
  });
}

void Fused::scatter(Range range, const std::byte* from) const {
  for_each_piece(range, [&](const Piece& piece, Range inside, std::size_t offset) {
    if (piece.dense != nullptr) {
      std::byte* target = piece.dense + inside.begin * element_;
      if (target != from + offset) copy_bytes(target, from + offset, inside.count * element_);
    } else if (piece.tensor->data == nullptr) {
      return;
    } else if (piece.tensor->dtype != dtype_) {
      write_converted(*piece.tensor, inside, dtype_, from + offset);
    } else {
      copy_to_strided(*piece.tensor, inside, from + offset);
    }
  });
}

std::byte* Fused::in_place(Range range) const {
  if (range.empty() || scale_ != 1) return nullptr;
  const Piece& piece = *piece_at(range.begin);
  if (piece.dense == nullptr || range.end() > piece.range.end()) return nullptr;
  return piece.dense + (range.begin - piece.range.begin) * element_;
}

const std::byte* Fused::read(Range range, std::byte* spare) const {
  if (const std::byte* data = in_place(range)) return data;
  gather(range, spare);
  return spare;
}

std::byte* Fused::prepare(Range range, std::byte* spare) const {
  std::byte* data = in_place(range);
  return data != nullptr ? data : spare;
}

void Fused::commit(Range range, const std::byte* spare) const {
  if (in_place(range) == nullptr) scatter(range, spare);
}

void Fused::copy_to(const Fused& output, std::byte* spare, std::size_t spare_bytes) const {
  const std::size_t length = spare_bytes / element_;
  for (const Range slice : all().slices(length)) {
    output.scatter(slice, read(slice, spare));
  }
}

}  // namespace ringfuse
