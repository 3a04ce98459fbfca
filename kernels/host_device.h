// Marks the arithmetic that the CPU and the GPU share.
#pragma once

#ifdef __CUDACC__
#define HEALTHPILL_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HEALTHPILL_HOST_DEVICE inline
#endif
