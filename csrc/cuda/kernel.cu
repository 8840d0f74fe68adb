#include <cuda_runtime.h>

#include "cuda/body.h"
#include "cuda/kernel.h"

namespace ckpt {
namespace {

// The most blocks to a multiprocessor whose share of its registers holds the plain kernel.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
constexpr int kPlainBlocks = 3;
#else
constexpr int kPlainBlocks = 4;
#endif

template <bool General>
__global__ void __launch_bounds__(kBlockThreads, General ? 1 : kPlainBlocks)
    mix_kernel(const Launch launch) {
  __shared__ BlockPlan plan;
  extern __shared__ double room[];
  if (threadIdx.x == 0) plan_block(launch, blockIdx.x, plan, room);
  __syncthreads();
  const Fault fault = run_thread<General>(plan, threadIdx.x);
  if (fault != kNoFault) {
    atomicMin(reinterpret_cast<unsigned long long*>(launch.faults) + plan.fault_slot, fault);
  }
}

}  // namespace

const char* enqueue(const Launch& launch, int device, void* stream) {
  if (launch.blocks == 0) return nullptr;
  if (launch.blocks > INT32_MAX) return "too many blocks for one launch";
  // Since CUDA 12, setting a device creates its context. The caller has made `device` current and
  // will switch back; this only binds its context, which our own runtime may not have seen yet.
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) {
    Launch argument = launch;
    void* arguments[] = {&argument};
    const auto kernel = launch.general ? mix_kernel<true> : mix_kernel<false>;
    // Unlike cudaGetLastError after <<<>>>, this does not pick up what torch left unread.
    status = cudaLaunchKernel(kernel, dim3(unsigned(launch.blocks)), dim3(kBlockThreads), arguments,
                              spline_room(launch) * sizeof(double), cudaStream_t(stream));
  }
  if (status == cudaSuccess) return nullptr;
  cudaGetLastError();  // or torch would report our failure as its own
  return cudaGetErrorString(status);
}

}  // namespace ckpt
