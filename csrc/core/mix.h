// A job with its stores resolved to addresses: what the kernels work on.
#pragma once

#include "core/table.h"

namespace ckpt {

constexpr int kPanel = 16;  // columns of the right factor that lie together
// Both factors are padded with zeros, so that no loop over them has a tail.
constexpr int kRankMultiple = 4, kColumnMultiple = 64;

// A matrix that is never stored: the product of two thin ones, as an adapter's delta is.
// The factors have the dtype of the product, fp32 or fp64, and are aligned to 16 bytes.
struct alignas(16) Product {
  const char* left;   // [rows][rank]
  const char* right;  // [columns / kPanel][rank][kPanel]
  int64_t columns;
  int64_t first;  // which of its elements is a tensor's element 0; less than a row either way
  int32_t rank;
};

// Where element 0 of a tensor would lie. Only the job's own elements need be there.
struct Tensor {
  const char* data;
  int32_t dtype;
  int16_t rounded_to = kF64;  // as it is loaded, by lanes that have kRounds; fp64 changes nothing
  bool is_product = false;    // `data` is a Product, for lanes that have kMultiplies
};

// Each has a sum of its own, in core/sums.h.
enum class Form : int16_t {
  kWeighted,
  kThinned,
  kThinnedByRow,
  kByLine,
  kClamped,
  kVaried,
  kShared
};

CKPT_INLINE Form form_of(const Table& table, const Job& job) {
  if (!has_masks(job.op)) return Form::kWeighted;
  if (job.op >= kByLine) return Form(int(Form::kByLine) + job.op - kByLine);
  return table.masks[job.first_input].row ? Form::kThinnedByRow : Form::kThinned;
}

struct Mix {
  const Tensor* inputs;
  const double* weights;
  const Mask* masks;
  int size;
  int16_t op;
  int16_t role;
  char* out;
  int32_t out_dtype;
  Form form;

  // The rest follows from the above; see `classify`.
  int lead;     // the input to start from or to copy; `size` if the sum is empty
  bool affine;  // the weights sum to one
  bool wide;    // the accumulator is fp64
  bool copies;  // the result is the bytes of input `lead`
};

// The caller goes on to set `inputs` and `out`, and to classify.
CKPT_INLINE Mix mix_of(const Table& table, const Job& job) {
  Mix mix{};
  mix.weights = table.weights + job.first_weight;
  mix.masks = table.masks ? table.masks + job.first_input : nullptr;
  mix.size = job.inputs;
  mix.op = job.op;
  mix.form = form_of(table, job);
  mix.role = job.role;
  mix.out_dtype = job.out.dtype;
  return mix;
}

// The input with the largest non-zero weight, the later on a tie; the last if all are zero.
CKPT_INLINE int heaviest(const double* weights, int size) {
  int best = size - 1;
  for (int k = size - 2; k >= 0; --k) {
    if (weights[k] != 0 && (weights[best] == 0 || weights[k] > weights[best])) best = k;
  }
  return best;
}

// For kPicked: has the mix use `room` for weights, in which one input has them all.
CKPT_INLINE void keep_heaviest(Mix& mix, double* room) {
  const int chosen = heaviest(mix.weights, mix.size);
  const double weight = mix.weights[chosen] != 0;  // an input of weight zero may not be read
  for (int k = 0; k < mix.size; ++k) room[k] = k == chosen ? weight : 0;
  mix.weights = room;
}

// Calls visit(k) for each input that a job reads.
template <class Visit>
CKPT_INLINE void for_each_read(int32_t op, const double* weights, int size, Visit visit) {
  const int copied = is_exact(op) ? heaviest(weights, size) : -1;
  for (int k = 0; k < size; ++k) {
    if (k == copied || (op != kPick && weights[k] != 0)) visit(k);
  }
}

CKPT_INLINE void classify(Mix& mix) {
  int active = 0;
  double total = 0;
  mix.lead = mix.size;
  mix.wide = mix.out_dtype == kF64;
  for (int k = 0; k < mix.size; ++k) {
    if (mix.weights[k] == 0) continue;
    if (active++ == 0) mix.lead = k;
    total += mix.weights[k];
    mix.wide |= mix.inputs[k].dtype == kF64;
  }
  mix.affine = total - 1 <= 1e-12 && 1 - total <= 1e-12;
  if (is_exact(mix.op)) {
    mix.lead = heaviest(mix.weights, mix.size);
    mix.copies = true;
  } else {
    mix.copies = active == 1 && mix.affine && mix.inputs[mix.lead].dtype == mix.out_dtype;
  }
}

}  // namespace ckpt
