#include "cuda/format.h"

#include <bit>

#include "core/dtype.h"
#include "core/identity.h"

namespace ringfuse::cuda {
namespace {

Format plain(DType tensor, DType wire, ReduceOp op) {
  return {{.tensor = tensor, .wire = wire, .packs = true, .identity = identity_bits(wire, op)},
          {.tensor = tensor, .wire = wire, .packs = false},
          {wire, op}};
}

// NCCL has no 16-bit integers, and its own average of integers overflows.
Format for_integers(DType dtype, ReduceOp op, const ReduceOptions& options, int divisor) {
  DType wire = size_of(dtype) == 2 ? DType::kInt32 : dtype;
  if (divisor > 1) wire = DType::kInt64;
  Format format = plain(dtype, wire, op);
  format.pack.halves = format.unpack.halves = divisor > 1 && size_of(dtype) == 8;
  format.pack.scale = options.prescale;
  format.unpack.scale = options.postscale;
  format.unpack.divisor = divisor;
  return format;
}

Format for_floats(DType dtype, DType wire, ReduceOp op, const ReduceOptions& options, int divisor) {
  // NCCL adds in the wire's dtype. Dividing first, by a power of two so as to lose nothing, keeps
  // an average of halves from overflowing.
  const int headroom = is_half(wire) ? int(std::bit_ceil(unsigned(divisor))) : 1;
  Format format = plain(dtype, wire, op);
  format.pack.scale = options.prescale / headroom;
  format.unpack.scale = options.postscale * headroom / divisor;
  return format;
}

}  // namespace

Format Format::for_moving(DType dtype) {
  const DType bits = unsigned_of_size(size_of(scalar_of(dtype)));
  return plain(bits, bits, ReduceOp::kSum);
}

Format Format::for_reducing(DType dtype, DType wire, const ReduceOptions& options, int ranks) {
  const bool averages = options.op == ReduceOp::kAverage || options.op == ReduceOp::kAdasum;
  const ReduceOp op = averages ? ReduceOp::kSum : options.op;
  const int divisor = averages ? ranks : 1;
  if (is_integer(dtype)) return for_integers(dtype, op, options, divisor);
  return for_floats(scalar_of(dtype), scalar_of(wire), op, options, divisor);
}

}  // namespace ringfuse::cuda
