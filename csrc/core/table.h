// The job table: the plain data that Python hands to every back end.
#pragma once

#include "core/standard.h"

#ifdef __CUDACC__
#define CKPT_INLINE __host__ __device__ __forceinline__
#elif defined(CKPT_QUICK_BUILD)  // for tests, to which the time to compile matters more
#define CKPT_INLINE inline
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
  // These take their numbers from the masks, and every input has a weight of one:
  kByLine,   // the base and its deltas, each times a factor for the row or column
  kClamped,  // input 1, held within `scale` of the base
  kVaried,   // where the deltas' spread is above the base's cut, their elected mean
  kShared,   // the mean of the deltas that are above their cuts; a lone one is scaled
};

CKPT_INLINE bool is_exact(int32_t op) { return op == kEqual || op == kPick; }
CKPT_INLINE bool has_masks(int32_t op) { return op >= kDeltas; }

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

  // For work by rows, in which all of a job's masks have one `row`, `size` and `duels`.
  int64_t row;         // the elements in one; 0 for no such work
  int64_t size;        // of the tensor, whose last row may be short
  int32_t duels;       // whether any input has them, so that whole rows are read
  int32_t by_column;   // whether the factors are for columns
  int64_t duel_below;  // a lower draw keeps an element only if it outranks a random one of its row
  uint64_t factors;    // the address of a double for each row or column, or 0
};

constexpr int64_t kLongestDuelRow = 1 << 16;

struct Table {
  const Job* jobs;
  int64_t size;
  const Operand* inputs;
  const double* weights;
  const Mask* masks;  // one for each input, if any job has masks
};

struct Span {
  int64_t begin, end;
};

// The elements of its inputs that a job needs, to compute those from `begin` up to `end`.
CKPT_INLINE Span span_read(const Table& table, const Job& job, int64_t begin, int64_t end) {
  if (!has_masks(job.op) || !table.masks[job.first_input].duels) return {begin, end};
  const Mask& mask = table.masks[job.first_input];
  const int64_t past = (end + mask.row - 1) / mask.row * mask.row;
  return {begin / mask.row * mask.row, past < mask.size ? past : mask.size};
}

// The entries of a mask's factors that those elements need.
CKPT_INLINE Span factors_read(const Mask& mask, int64_t begin, int64_t end) {
  if (!mask.factors || begin == end) return {0, 0};
  return mask.by_column ? Span{0, mask.row} : Span{begin / mask.row, (end - 1) / mask.row + 1};
}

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
