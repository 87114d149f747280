#include "support/oracle.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace ringfuse::test {
namespace {

class SmallFloat {
 public:
  // The last entry is where infinity would be if its exponent were an ordinary one.
  explicit SmallFloat(int fraction_bits) {
    const int exponents = 1 << (15 - fraction_bits);
    for (int bits = 0; bits <= (exponents - 1) << fraction_bits; ++bits) {
      const int exponent = bits >> fraction_bits;
      const int significand = bits % (1 << fraction_bits) + (exponent > 0 ? 1 << fraction_bits : 0);
      magnitudes_.push_back(std::ldexp(
          Scalar(significand), std::max(exponent, 1) - (exponents / 2 - 1) - fraction_bits));
    }
  }

  [[nodiscard]] Scalar decode(std::uint16_t bits) const {
    const std::size_t place = bits & 0x7fff;
    if (place >= magnitudes_.size()) return std::numeric_limits<Scalar>::quiet_NaN();
    const Scalar magnitude = place + 1 == magnitudes_.size() ? HUGE_VALL : magnitudes_[place];
    return bits >> 15 != 0 ? -magnitude : magnitude;
  }

  [[nodiscard]] std::uint16_t encode(Scalar value) const {
    if (std::isnan(value)) return 0x7fff;
    const Scalar magnitude = std::min(std::abs(value), magnitudes_.back());
    const auto above = std::lower_bound(magnitudes_.begin(), magnitudes_.end(), magnitude);
    auto bits = above - magnitudes_.begin();
    if (*above != magnitude) {
      const Scalar middle = (above[-1] + above[0]) / 2;
      if (magnitude < middle || (magnitude == middle && bits % 2 == 1)) --bits;
    }
    return std::uint16_t(bits | (std::signbit(value) ? 0x8000 : 0));
  }

 private:
  std::vector<Scalar> magnitudes_;
};

const SmallFloat& small_float(DType dtype) {
  static const SmallFloat kFloat16(10);
  static const SmallFloat kBFloat16(7);
  return dtype == DType::kFloat16 ? kFloat16 : kBFloat16;
}

template <class T>
T read(const void* data, std::size_t index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(data) + index * sizeof value, sizeof value);
  return value;
}

template <class T>
void write(void* data, std::size_t index, T value) {
  std::memcpy(static_cast<char*>(data) + index * sizeof value, &value, sizeof value);
}

}  // namespace

std::vector<DType> reducible_dtypes() {
  std::vector<DType> dtypes;
  for (int code = int(DType::kInt8); code <= int(DType::kComplex128); ++code) {
    dtypes.push_back(DType(code));
  }
  return dtypes;
}

DType real_part_of(DType dtype) {
  if (dtype == DType::kComplex64) return DType::kFloat32;
  return dtype == DType::kComplex128 ? DType::kFloat64 : dtype;
}

Scalar load(DType dtype, const void* data, std::size_t index) {
  switch (real_part_of(dtype)) {
    case DType::kInt8:
      return read<std::int8_t>(data, index);
    case DType::kInt16:
      return read<std::int16_t>(data, index);
    case DType::kUInt16:
      return read<std::uint16_t>(data, index);
    case DType::kInt32:
      return read<std::int32_t>(data, index);
    case DType::kUInt32:
      return read<std::uint32_t>(data, index);
    case DType::kInt64:
      return read<std::int64_t>(data, index);
    case DType::kUInt64:
      return read<std::uint64_t>(data, index);
    case DType::kFloat16:
    case DType::kBFloat16:
      return small_float(dtype).decode(read<std::uint16_t>(data, index));
    case DType::kFloat32:
      return read<float>(data, index);
    case DType::kFloat64:
      return read<double>(data, index);
    default:
      return read<std::uint8_t>(data, index);
  }
}

void store(DType dtype, void* data, std::size_t index, Scalar value) {
  switch (real_part_of(dtype)) {
    case DType::kFloat16:
    case DType::kBFloat16:
      return write(data, index, small_float(dtype).encode(value));
    case DType::kFloat32:
      return write(data, index, float(value));
    case DType::kFloat64:
      return write(data, index, double(value));
    default:
      const auto wrapped = std::uint64_t(__extension__ static_cast<__int128>(value));
      std::memcpy(static_cast<char*>(data) + index * size_of(dtype), &wrapped, size_of(dtype));
  }
}

}  // namespace ringfuse::test
