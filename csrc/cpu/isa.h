// One build of the kernels per instruction set, chosen at run time.
#pragma once

// Included here, ahead of any target pragma, so that the standard library stays baseline code.
#include <cstring>
#include <string>
#include <type_traits>
#include <vector>

#include "core/mix.h"
#include "core/statistics.h"

// Compiles the functions up to CKPT_END_TARGET for the named processor features.
#define CKPT_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define CKPT_BEGIN_TARGET(features) \
  CKPT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define CKPT_END_TARGET CKPT_PRAGMA(clang attribute pop)
#else
#define CKPT_BEGIN_TARGET(features) CKPT_PRAGMA(GCC push_options) CKPT_PRAGMA(GCC target(features))
#define CKPT_END_TARGET CKPT_PRAGMA(GCC pop_options)
#endif

namespace ckpt {

constexpr int kRoundingBlock = 128;
constexpr int kTileRows = 6;  // of a product
constexpr int kMostLanes = 16;
constexpr int kGramTile = 256;
// Rows of a Gram matrix that are summed at a time. All 1,024 would take 134 MB of lanes.
constexpr int kGramBand = 32;

// All but `nans` are over the finite elements.
struct Summary {
  double min, max, sum, squares;
  int64_t nans, finite;
};

// The logarithm of the sum of exponentials of input 0 and of input 1, and the mean of the delta
// under the latter's softmax.
struct Softmaxes {
  double base, model, delta;
};

struct Kernels {
  // Computes elements [begin, end) and returns the first fault among them.
  Fault (*mix)(const Mix& mix, int64_t begin, int64_t end, bool bypass_cache);

  // The same for inputs that are rounded as they are loaded, over whole blocks. It gives up, and
  // returns false, at a result that is not in range.
  bool (*mix_rounding)(const Mix& mix, int64_t begin, int64_t end, bool bypass_cache);

  // Writes rows [begin, end) of a product, whose dtype is fp32 or fp64.
  void (*multiply)(const Product& product, int32_t dtype, int64_t begin, int64_t end, char* out);

  // See survey.h.
  void (*gram)(const Mix& mix, int64_t begin, int64_t end, bool relative, double* scratch,
               double* result);
  void (*gram_by_column)(const Mix& mix, int64_t begin, int64_t end, int64_t length, bool relative,
                         double* scratch, double* sums);
  Softmaxes (*softmaxes)(const Mix& mix, int64_t begin, int64_t end, double* scratch);
  Summary (*summarize)(const Mix& mix, int64_t begin, int64_t end);

  void (*scores)(const Mix& mix, int64_t begin, int64_t end, uint32_t* out);
  // Copies the scores from `low` to `high` in any order, and gives their number; it may write up to
  // kMostLanes more. It adds the number of higher ones to `above`.
  int64_t (*collect)(const Mix& mix, int64_t begin, int64_t end, uint32_t low, uint32_t high,
                     uint32_t* out, int64_t& above);
  void (*weigh)(const Mix& mix, int64_t begin, int64_t end, Masses* masses);
};

struct Isa {
  const char* name;
  const Kernels* kernels;
};

extern const Kernels kAvx512Kernels, kAvx2Kernels, kNeonKernels, kPortableKernels;

// The instruction sets that this processor runs, fastest first.
const std::vector<Isa>& supported_isas();
const Kernels& kernels_for(const std::string& isa);

}  // namespace ckpt
