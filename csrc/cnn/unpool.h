#pragma once

#include <cstdint>

namespace ringfuse::cnn {

// Activations laid out as [planes][height][width][block], which covers nChw8c, nChw16c and nhwc.
struct Planes {
  std::int64_t planes;
  std::int64_t height;
  std::int64_t width;
  std::int64_t block;
};

// The gradient through ReLU and 2x2 max pooling: each of `gradient` goes to the first largest of
// its four `activations`, if that is positive. The height and width are even.
//
// oneDNN's pooling can do this only if its forward pass records the winners, and with AVX2 the two
// then take a quarter of the whole step.
void relu_pool_backward(const Planes& shape, const float* activations, const float* gradient,
                        float* result);

}  // namespace ringfuse::cnn
