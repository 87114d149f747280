#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <vector>

#include "ringfuse/tensor.h"
#include "support/oracle.h"

namespace ringfuse::test {

using Scalars = std::vector<Scalar>;

enum class Layout { kRowMajor, kColumnMajor };

// A matrix of any real dtype. Its elements are numbered in row-major order, whatever its layout.
class Table {
 public:
  Table(DType dtype, std::int64_t rows, std::int64_t columns, const Scalars& values = {},
        Layout layout = Layout::kRowMajor);

  [[nodiscard]] TensorView view();
  [[nodiscard]] Scalars values() const;

 private:
  [[nodiscard]] std::size_t place_of(std::size_t index) const;

  DType dtype_;
  std::int64_t rows_;
  std::int64_t columns_;
  Layout layout_;
  std::vector<std::uint8_t> bytes_;
};

Scalars values_of(const TensorView& dense);
Scalars generate(std::size_t count, const std::function<Scalar(std::size_t index)>& value);

// What `dtype` makes of `value`. Integers truncate.
Scalar rounded(DType dtype, Scalar value);

// Whether `got` is right for a reduction that should give `wanted`. It must be equal, but for a
// GPU's average of floats: that multiplies by 1 / ranks, and may be off in its last few places.
bool agrees(ReduceOp op, DType dtype, Scalar got, Scalar wanted);
testing::AssertionResult agree(ReduceOp op, DType dtype, const Scalars& got, const Scalars& wanted);

// Element by element and unrounded, for any op but Adasum.
Scalars reduced(ReduceOp op, const std::vector<Scalars>& inputs);

}  // namespace ringfuse::test
