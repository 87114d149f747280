#include "cnn/unpool.h"

namespace ringfuse::cnn {

void relu_pool_backward(const Planes& shape, const float* activations, const float* gradient,
                        float* result) {
  const std::int64_t block = shape.block;
  const std::int64_t row = shape.width * block;
#pragma omp parallel for
  for (std::int64_t plane = 0; plane < shape.planes; ++plane) {
    const float* from = gradient + plane * (shape.height / 2) * (shape.width / 2) * block;
    for (std::int64_t y = 0; y + 1 < shape.height; y += 2) {
      for (std::int64_t x = 0; x + 1 < shape.width; x += 2, from += block) {
        const std::int64_t corner = (plane * shape.height + y) * row + x * block;
        const float* in = activations + corner;
        float* out = result + corner;
#pragma omp simd
        for (std::int64_t c = 0; c < block; ++c) {
          // Each takes the gradient from those before it by being strictly larger.
          const float first = in[c];
          const float second = in[block + c];
          const float third = in[row + c];
          const float fourth = in[row + block + c];
          const float best_of_two = first < second ? second : first;
          const float best_of_three = best_of_two < third ? third : best_of_two;
          float rest = from[c];
          const auto take_if = [&rest](bool wins) {
            const float taken = wins ? rest : 0.F;
            rest = wins ? 0.F : rest;
            return taken;
          };
          out[row + block + c] = take_if(fourth > best_of_three);
          out[row + c] = take_if(third > best_of_two);
          out[block + c] = take_if(second > first);
          out[c] = take_if(first > 0);
        }
      }
    }
  }
}

}  // namespace ringfuse::cnn
