// One launch of the GPU kernel, as Python describes it. Every address is on the device.
#pragma once

#include "core/mix.h"

namespace ckpt {

constexpr int kBlockThreads = 256;
constexpr int kBlockElements = 16384;

// The thread block's share of a job: kBlockElements of it, the `chunk`th such.
struct BlockTask {
  int32_t job;
  int32_t chunk;
};

struct Launch {
  uint64_t jobs;     // Job[], each out.offset being an address
  uint64_t inputs;   // Tensor[]
  uint64_t weights;  // double[]
  uint64_t masks;    // Mask[], or 0
  uint64_t tasks;    // BlockTask[blocks]
  uint64_t faults;   // Fault[job_count + 1]; the last is set if t is out of range
  int64_t job_count;
  int64_t blocks;
  int32_t general;  // some job is sparse or has an fp64 operand

  // With anchors > 0, jobs whose first_weight is 0 take their weights from this spline at t.
  int32_t anchors;
  int32_t order;
  int32_t extrapolate;
  uint64_t spline;     // double[]: at, knots, inverse
  uint64_t t_address;  // of a float of dtype t_dtype; if 0, `t` is used
  double t;
  int64_t t_dtype;
};

static_assert(sizeof(Tensor) == 16, "engine/cuda/packing.py lays these out");

}  // namespace ckpt
