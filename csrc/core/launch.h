// A job table as the GPU reads it, and one launch over it. cpu/gpu_table.h writes both.
#pragma once

#include "core/mix.h"
#include "core/statistics.h"

// Every kernel; cuda/kernels.h defines them. The sums of one dtype are in the order of Dtype.
#define CKPT_KERNELS(X) \
  X(follow_curve)       \
  X(copy_bytes)         \
  X(sum_f32)            \
  X(sum_bf16)           \
  X(sum_f16)            \
  X(sum_e4m3)           \
  X(sum_e5m2)           \
  X(sum_any)            \
  X(sum_sparse)         \
  X(sum_masked)         \
  X(sum_wide)           \
  X(sum_products)       \
  X(gram)               \
  X(weigh)              \
  X(weigh_any)          \
  X(count)              \
  X(locate)

namespace ckpt {

#define CKPT_ENUMERATOR(name) name,
enum class Kernel : int64_t { CKPT_KERNELS(CKPT_ENUMERATOR) };
#undef CKPT_ENUMERATOR
#define CKPT_NAME(name) #name,
constexpr const char* kKernelNames[] = {CKPT_KERNELS(CKPT_NAME)};
#undef CKPT_NAME
constexpr int kKernelCount = sizeof kKernelNames / sizeof *kKernelNames;

constexpr int kBlockThreads = 256;
constexpr int kBlockWarps = kBlockThreads / kSumLanes;
constexpr int kBlockElements = 16384;  // for a thread block that mixes
constexpr int kTileSide = 128;         // of the same share, in a job with products
constexpr int kFewInputs = 5;          // the most that the sums of one dtype take

// A thread block's share of a job: the `chunk`th run of its elements.
struct BlockTask {
  int32_t job;
  int32_t chunk;
};

// The squares that cover a job's elements, if these are in rows of `columns`.
struct Tiles {
  int64_t columns = 0, first_row = 0, across = 0, count = 0;
  bool regular = false;  // every product has those rows, which hold whole packs
};

// An input that is read, in the one access that a thread needs to learn of it.
struct alignas(16) Term {
  const char* data;
  float weight;
  int16_t dtype;
  int16_t input;  // its place among the job's
};

struct GpuJob {
  Mix mix;
  int64_t start, count;
  double* own_weights;
  Term* terms;    // with room for every input
  Tiles tiles;    // for a job with products
  bool on_curve;  // its weights are the curve's at t

  // The rest follows from the above; see `plan`.
  bool aligned;  // element `start` of every tensor is, to 16 bytes
  bool skipped;  // t is out of range
  int32_t term_count;
};

CKPT_INLINE bool is_aligned(const char* tensor, int32_t dtype, int64_t index) {
  return (uint64_t(tensor) + index * item_size(dtype)) % 16 == 0;
}

// Once for each job, and never in the kernels that move the bytes: on the host, or for weights that
// depend on t, in follow_curve.
CKPT_INLINE void plan(GpuJob& job) {
  Mix& mix = job.mix;
  if (mix.role == kPicked) keep_heaviest(mix, job.own_weights);
  classify(mix);
  job.aligned = is_aligned(mix.out, mix.out_dtype, job.start);
  job.term_count = 0;
  for_each_read(mix.op, mix.weights, mix.size, [&](int k) {
    const Tensor input = mix.inputs[k];
    job.aligned &= is_aligned(input.data, input.dtype, job.start);
    job.terms[job.term_count++] = {input.data, float(mix.weights[k]), int16_t(input.dtype),
                                   int16_t(k)};
  });
}

// Every address is on the device.
struct Launch {
  int64_t kernel;
  int64_t blocks;
  uint64_t jobs;  // GpuJob[job_count]
  int64_t job_count;
  uint64_t tasks;   // BlockTask[blocks]
  uint64_t faults;  // Fault[job_count + 1]; the last is set if t is out of range

  // For follow_curve.
  uint64_t spline;   // double[]: at, knots, inverse
  uint64_t weights;  // double[anchors], where the jobs on the curve find theirs
  int32_t anchors;
  int32_t order;
  int64_t extrapolate;
  double t;
  uint64_t t_address;  // of a float of dtype t_dtype; if 0, `t` is used
  int64_t t_dtype;

  // For the statistics, as in cpu/survey.h.
  uint64_t ranges;   // Range[job_count]
  uint64_t results;  // matrices, Masses, Bins or Cuts
  uint64_t above;
  int32_t width;  // of a matrix or a histogram
  int32_t relative;
};

template <class T>
CKPT_INLINE T* at_address(uint64_t address) {
  return reinterpret_cast<T*>(address);
}

// How many numbers a launch's `spline` has.
CKPT_INLINE int spline_size(int anchors, int order) {
  return 2 * anchors + order + 1 + (order < 2 ? 0 : anchors * anchors);
}

CKPT_INLINE int64_t pair_count(int inputs) { return int64_t{inputs} * (inputs + 1) / 2; }

}  // namespace ckpt
