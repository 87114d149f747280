#pragma once

// Marks logic that GPU kernels share with the CPU.
#ifdef __CUDACC__
#define RINGFUSE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define RINGFUSE_HOST_DEVICE inline
#endif
