#pragma once

#include <vector>

#include "cuda/api.h"

// Runs the kernels' own logic on the CPU, at every position of their grids.
namespace ringfuse::test {

template <class Body>
void for_each_thread(std::uint32_t blocks, Body body) {
  for (std::uint32_t block = blocks; block-- > 0;) {
    for (std::uint32_t thread = 0; thread < cuda::kThreadsPerBlock; ++thread) body(block, thread);
  }
}

inline void run_grid(const cuda::DenseCopy& table) {
  cuda::visit_dense_types(table.conversion, [&](auto from, auto to) {
    for_each_thread(table.blocks(), [&](std::uint32_t block, std::uint32_t thread) {
      cuda::run_dense_copy<decltype(from), decltype(to)>(table, block, thread);
    });
  });
}

inline void run_grid(const cuda::GeneralCopy& table) {
  for_each_thread(table.blocks(), [&](std::uint32_t block, std::uint32_t thread) {
    cuda::run_general_copy(table, block, thread);
  });
}

inline void run_grid(const cuda::AdasumStep& step) {
  const std::size_t threads = step.blocks() * cuda::kThreadsPerBlock;
  const auto run = [&](auto real) {
    for_each_thread(step.dots == nullptr ? 0 : step.blocks(), [&](auto block, auto thread) {
      if (thread == 0) step.dots[block] = {};
      step.dots[block] +=
          step.measure<decltype(real)>(block * cuda::kThreadsPerBlock + thread, threads);
    });
    for (std::size_t thread = 0; thread < threads; ++thread) {
      step.combine<decltype(real)>(thread, threads);
    }
  };
  if (step.doubles) return run(double{});
  run(float{});
}

}  // namespace ringfuse::test
