#include "support/table.h"

#include <algorithm>
#include <cmath>

#include "core/dtype.h"
#include "support/job.h"

namespace ringfuse::test {

Table::Table(DType dtype, std::int64_t rows, std::int64_t columns, const Scalars& values,
             Layout layout)
    : dtype_(dtype),
      rows_(rows),
      columns_(columns),
      layout_(layout),
      bytes_(std::size_t(rows * columns) * size_of(dtype)) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    store(dtype_, bytes_.data(), place_of(i), values[i]);
  }
}

TensorView Table::view() {
  TensorView tensor = test::view(bytes_);
  tensor.dtype = dtype_;
  tensor.shape = {rows_, columns_};
  const auto element = std::int64_t(size_of(dtype_));
  if (layout_ == Layout::kColumnMajor) tensor.strides = {element, rows_ * element};
  return tensor;
}

Scalars Table::values() const {
  return generate(rows_ * columns_,
                  [&](std::size_t i) { return load(dtype_, bytes_.data(), place_of(i)); });
}

std::size_t Table::place_of(std::size_t index) const {
  return layout_ == Layout::kRowMajor ? index : index % columns_ * rows_ + index / columns_;
}

Scalars values_of(const TensorView& dense) {
  return generate(dense.count(), [&](std::size_t i) { return load(dense.dtype, dense.data, i); });
}

Scalars generate(std::size_t count, const std::function<Scalar(std::size_t index)>& value) {
  Scalars values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = value(i);
  return values;
}

Scalar rounded(DType dtype, Scalar value) {
  std::uint64_t slot = 0;
  store(dtype, &slot, 0, is_integer(dtype) ? std::trunc(value) : value);
  return load(dtype, &slot, 0);
}

bool agrees(ReduceOp op, DType dtype, Scalar got, Scalar wanted) {
  const DType real = real_part_of(dtype);
  if (device_under_test() == kHost || op != ReduceOp::kAverage || is_half(real) ||
      is_integer(real)) {
    return got == wanted;
  }
  return std::abs(got - wanted) <=
         std::abs(wanted) * (real == DType::kFloat32 ? 0x1p-21L : 0x1p-50L);
}

testing::AssertionResult agree(ReduceOp op, DType dtype, const Scalars& got,
                               const Scalars& wanted) {
  const auto each = [&](Scalar a, Scalar b) { return agrees(op, dtype, a, b); };
  if (std::equal(got.begin(), got.end(), wanted.begin(), wanted.end(), each))
    return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << ringfuse::name_of(op) << ' ' << ringfuse::name_of(dtype) << " gave "
         << testing::PrintToString(got) << ", not " << testing::PrintToString(wanted);
}

Scalars reduced(ReduceOp op, const std::vector<Scalars>& inputs) {
  return generate(inputs[0].size(), [&](std::size_t i) {
    Scalar total = inputs[0][i];
    for (std::size_t rank = 1; rank < inputs.size(); ++rank) {
      const Scalar value = inputs[rank][i];
      total = op == ReduceOp::kMin       ? std::min(total, value)
              : op == ReduceOp::kMax     ? std::max(total, value)
              : op == ReduceOp::kProduct ? total * value
                                         : total + value;
    }
    return op == ReduceOp::kAverage ? total / Scalar(inputs.size()) : total;
  });
}

}  // namespace ringfuse::test
