#pragma once

#include <cstddef>
#include <limits>
#include <vector>

// For the tests of quantizing.
namespace ringfuse::test {

using Floats = std::vector<float>;
inline constexpr std::size_t kBlock = 64;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

}  // namespace ringfuse::test
