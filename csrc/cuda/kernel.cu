// The kernels' entry points, which both nvcc and NVRTC compile; and for nvcc, their launch.
#include "cuda/kernels.h"

#define CKPT_ENTRY_POINT(name)                                                      \
  extern "C" __global__ void __launch_bounds__(ckpt::kBlockThreads,                 \
                                               ckpt::bodies::name::kResidentBlocks) \
      ckpt_##name(const ckpt::Launch launch) {                                      \
    __shared__ ckpt::bodies::name::Shared shared;                                   \
    ckpt::bodies::name::run(launch, blockIdx.x, shared);                            \
  }
CKPT_KERNELS(CKPT_ENTRY_POINT)

#ifndef __CUDACC_RTC__
#include <cuda_runtime.h>

#include "cuda/enqueue.h"

const char* ckpt::enqueue(const Launch& launch, int device, void* stream) {
#define CKPT_ADDRESS(name) ckpt_##name,
  static void (*const kKernels[])(Launch) = {CKPT_KERNELS(CKPT_ADDRESS)};
  // Since CUDA 12, setting a device creates its context. The caller has made `device` current and
  // will switch back; this only binds its context, which our own runtime may not have seen yet.
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) {
    Launch argument = launch;
    void* arguments[] = {&argument};
    // Unlike cudaGetLastError after <<<>>>, this does not pick up what torch left unread.
    status = cudaLaunchKernel(kKernels[launch.kernel], dim3(unsigned(launch.blocks)),
                              dim3(kBlockThreads), arguments, 0, cudaStream_t(stream));
  }
  if (status == cudaSuccess) return nullptr;
  cudaGetLastError();  // or torch would report our failure as its own
  return cudaGetErrorString(status);
}
#endif
