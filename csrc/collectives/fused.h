#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "core/range.h"
#include "ringfuse/tensor.h"

namespace ringfuse {

// Many tensors of one dtype as one logical array. Nothing is ever packed whole: algorithms work
// through it a slice at a time, in place where a slice lies in one dense tensor.
class Fused {
 public:
  // Reads are multiplied by `scale`, and rounded to `dtype`.
  explicit Fused(DType dtype, double scale = 1.0, ReduceOp op = ReduceOp::kSum)
      : dtype_(dtype), op_(op), element_(size_of(dtype)), scale_(scale) {}

  // `tensor` must outlive this object, and is converted if it has another floating-point type. One
  // with no data stands in for a rank that has joined: it reads as the identity of `op`, and drops
  // what is written.
  void append(const TensorView& tensor) { append(tensor, {0, tensor.count()}); }
  void append(const TensorView& tensor, Range elements);
  void append(std::byte* dense, std::size_t count);
  // Appends elements that read as the identity, and drop what is written.
  void pad(std::size_t count);

  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] std::size_t element() const { return element_; }
  [[nodiscard]] std::size_t count() const { return count_; }
  [[nodiscard]] std::size_t bytes() const { return count_ * element_; }
  [[nodiscard]] Range all() const { return {0, count_}; }

  [[nodiscard]] Fused part(Range range) const;

  // Whether any of it stands in for a rank that has joined.
  [[nodiscard]] bool drops_writes() const;
  // The tensors where they lie, or nothing unless all are dense and unscaled.
  [[nodiscard]] std::vector<std::span<std::byte>> runs() const;

  void gather(Range range, std::byte* to) const;
  void scatter(Range range, const std::byte* from) const;

  // The range where it lies, or null if it is not one dense, unscaled run.
  [[nodiscard]] std::byte* in_place(Range range) const;

  // The range in place if possible, or else gathered into `spare`.
  const std::byte* read(Range range, std::byte* spare) const;

  // Where to write the range: in place if possible, or else `spare`. `commit` must follow.
  std::byte* prepare(Range range, std::byte* spare) const;
  void commit(Range range, const std::byte* spare) const;

  // Copies all of it, a slice of `spare_bytes` at a time.
  void copy_to(const Fused& output, std::byte* spare, std::size_t spare_bytes) const;

 private:
  struct Piece {
    Range range;
    std::byte* dense;          // If the piece is a plain array of `dtype_`. Otherwise it is
    const TensorView* tensor;  // this tensor's elements
    std::size_t first;         // from this one on.
  };

  void add(const Piece& piece);
  [[nodiscard]] std::span<const Piece> pieces() const {
    return several_.empty() ? std::span(&first_, count_ > 0 ? 1 : 0) : std::span(several_);
  }
  [[nodiscard]] const Piece* piece_at(std::size_t index) const;
  template <class Visit>
  void for_each_piece(Range range, Visit visit) const;
  void fill_with_identity(std::byte* to, std::size_t count) const;

  DType dtype_;
  ReduceOp op_;
  std::size_t element_;
  double scale_;
  std::size_t count_ = 0;
  Piece first_{};  // Most have no other, and so allocate nothing.
  std::vector<Piece> several_;
};

}  // namespace ringfuse
