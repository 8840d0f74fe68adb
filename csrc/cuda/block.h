// What a kernel asks of its thread block. Kernels are host code too, where the threads take turns,
// so that tests can run them over the same grid with no GPU.
#pragma once

#include "core/lanes.h"
#include "core/launch.h"

namespace ckpt {

// Calls step(thread) for each thread. Only shared memory carries over from one step to the next.
template <class Step>
CKPT_INLINE void each_thread(Step step) {
#ifdef __CUDA_ARCH__
  step(int(threadIdx.x));
#else
  for (int thread = 0; thread < kBlockThreads; ++thread) step(thread);
#endif
}

// The same, after every thread has finished the step before.
template <class Step>
CKPT_INLINE void then_each_thread(Step step) {
#ifdef __CUDA_ARCH__
  __syncthreads();
#endif
  each_thread(step);
}

// The type that CUDA's atomics have for an integer.
template <class T>
using Atomic = std::conditional_t<sizeof(T) == 8, unsigned long long, unsigned>;

#ifdef __CUDA_ARCH__
#define CKPT_ATOMIC(function, result) \
  function(reinterpret_cast<Atomic<T>*>(&total), Atomic<T>(value))
#else
#define CKPT_ATOMIC(function, result) total = result
#endif

template <class T>
CKPT_INLINE void atomic_add(T& total, T value) {
  CKPT_ATOMIC(atomicAdd, total + value);
}

template <class T>
CKPT_INLINE void atomic_or(T& total, T value) {
  CKPT_ATOMIC(atomicOr, total | value);
}

template <class T>
CKPT_INLINE void atomic_min(T& total, T value) {
  CKPT_ATOMIC(atomicMin, value < total ? value : total);
}

#undef CKPT_ATOMIC

// The elements of a job that one block works on.
struct Share {
  const GpuJob& job;
  int32_t number;  // of the job
  int64_t begin;
  int count;
};

CKPT_INLINE Share share_of(const Launch& launch, int64_t block, int elements) {
  const BlockTask task = at_address<const BlockTask>(launch.tasks)[block];
  const GpuJob& job = at_address<const GpuJob>(launch.jobs)[task.job];
  const int64_t skipped = int64_t{task.chunk} * elements, left = job.count - skipped;
  return {job, task.job, job.start + skipped, int(left < elements ? left : elements)};
}

}  // namespace ckpt
