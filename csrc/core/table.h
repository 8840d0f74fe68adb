// The job table: the plain data that Python hands to every back end.
#pragma once

#include "core/standard.h"

#ifdef __CUDACC__
#define CKPT_INLINE __host__ __device__ __forceinline__
#else
#define CKPT_INLINE inline __attribute__((always_inline))
#endif

namespace ckpt {

// kBytes stands for every dtype that is copied and never computed on.
enum Dtype : int32_t { kF64, kF32, kBF16, kF16, kE4M3, kE5M2, kBytes };

enum Op : int16_t {
  kSum,    // the weighted sum of the inputs
  kEqual,  // a copy of bytes on which the inputs must agree
  kPick,   // a copy of the bytes of the input with the largest weight
  // Input 0, the base, plus a weighted sum of the other inputs' masked deltas from it:
  kDeltas,       // all of them
  kElectedSum,   // those with the sign of their total
  kElectedMean,  // the same, divided by the sum of their weights
};

CKPT_INLINE bool is_exact(int32_t op) { return op == kEqual || op == kPick; }
CKPT_INLINE bool is_sparse(int32_t op) { return op >= kDeltas; }

// What a float tensor is, where that is not a weight.
enum Role : int16_t {
  kWeight,
  kVariance,  // a negative result is a fault
  kPicked,    // for kSum: the input with the largest weight takes all of it
};

constexpr int kMaxInputs = 1024;

// Where element 0 of a tensor lies. A store is a block of memory or a file.
struct Operand {
  int64_t offset;
  int32_t store;
  int32_t dtype;
};

// Elements [start, start + count) of one output tensor.
struct Job {
  Operand out;
  int64_t start;
  int64_t count;
  int64_t first_input;
  int64_t first_weight;
  int32_t inputs;
  int16_t op;
  int16_t role;
  // Adjacent jobs with one group number cover the same elements and advance together, so that the
  // inputs they share are read once.
  int64_t group;
};

CKPT_INLINE bool advance_together(const Job& a, const Job& b) {
  return a.group == b.group && a.start == b.start && a.count == b.count;
}

// A place in the ranking of a delta's elements, largest first and then lowest index first. Above it
// are greater magnitudes, and equal ones before `index`. A negative magnitude means no cut.
struct Cut {
  int64_t magnitude;
  int64_t index;
};

// Keeps the elements that are above `keep`, are not above `drop`, and survive the draw.
struct Mask {
  Cut keep;
  Cut drop;
  uint64_t key;
  int64_t drop_below;  // out of 2^32
  double scale;        // of what is kept; the base's scales the combined delta
};

struct Table {
  const Job* jobs;
  int64_t size;
  const Operand* inputs;
  const double* weights;
  const Mask* masks;  // one for each input, if any job is sparse
};

// A bad result, packed so that the smallest fault of a job is its first, however work was split.
using Fault = uint64_t;
enum FaultKind : uint32_t { kNonFiniteInput, kOverflow, kUnequal, kNegative };
constexpr Fault kNoFault = ~Fault{0};
constexpr int kFaultInputShift = 2;
constexpr int kFaultElementShift = 12;
static_assert(kMaxInputs == 1 << (kFaultElementShift - kFaultInputShift));

CKPT_INLINE Fault make_fault(int64_t element, int input, FaultKind kind) {
  return Fault(element) << kFaultElementShift | Fault(input) << kFaultInputShift | kind;
}

CKPT_INLINE Fault earlier(Fault a, Fault b) { return a < b ? a : b; }

CKPT_INLINE constexpr int item_size(int32_t dtype) {
  return dtype == kF64 ? 8 : dtype == kF32 ? 4 : dtype <= kF16 ? 2 : 1;
}

}  // namespace ckpt
