#include "collectives/fused.h"

#include <algorithm>

#include "core/strided.h"
#include "kernels/copy.h"
#include "kernels/reduce.h"

namespace ringfuse {

void Fused::append(const TensorView& tensor) {
  const std::size_t count = tensor.count();
  if (count == 0 || is_dense(tensor)) return append(static_cast<std::byte*>(tensor.data), count);
  pieces_.push_back({{count_, count}, nullptr, &tensor});
  count_ += count;
}

void Fused::append(std::byte* dense, std::size_t count) {
  if (count == 0) return;
  pieces_.push_back({{count_, count}, dense, nullptr});
  count_ += count;
}

const Fused::Piece* Fused::piece_at(std::size_t index) const {
  return &*std::partition_point(pieces_.begin(), pieces_.end(),
                                [&](const Piece& piece) { return piece.range.end() <= index; });
}

// Calls `visit(piece, elements of the piece, byte offset into the range)`.
template <class Visit>
void Fused::for_each_piece(Range range, Visit visit) const {
  if (range.empty()) return;
  const Piece* piece = piece_at(range.begin);
  for (std::size_t at = range.begin; at < range.end(); at = (piece++)->range.end()) {
    const Range inside{at - piece->range.begin, std::min(range.end(), piece->range.end()) - at};
    visit(*piece, inside, (at - range.begin) * element_);
  }
}

void Fused::gather(Range range, std::byte* to) const {
  for_each_piece(range, [&](const Piece& piece, Range inside, std::size_t offset) {
    std::byte* target = to + offset;
    const std::byte* source = target;
    if (piece.dense != nullptr) {
      source = piece.dense + inside.begin * element_;
    } else {
      copy_from_strided(*piece.strided, inside, target);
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
    if (piece.dense == nullptr) return copy_to_strided(*piece.strided, inside, from + offset);
    std::byte* target = piece.dense + inside.begin * element_;
    if (target != from + offset) copy_bytes(target, from + offset, inside.count * element_);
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
