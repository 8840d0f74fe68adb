// The kernel for weighted sums in which some inputs are products. Those are worked out in
// registers: a thread takes four rows of four columns at a time, so that each load of a factor
// serves four.
#pragma once

#include "cuda/mixing.h"

namespace ckpt {

template <class Number>
struct Multiplying : Scalar<Number> {
  static constexpr bool kMultiplies = true;
};

// Reads four floats of a factor in one access.
struct WideFactorReader {
  struct Left {
    float numbers[kRankMultiple];
    CKPT_INLINE void read(const float* from) { right(from, 0, numbers); }
  };

  static CKPT_INLINE void right(const float* from, int, float (&values)[4]) {
    uint32_t words[4];
    fetch<16>(reinterpret_cast<const char*>(from), words);
    decode<kF32>(words, 0, values);
  }
};

struct SumProducts : Mixing<SumProducts> {
  static constexpr int kResidentBlocks = 2;
  static constexpr int kSide = 4, kAcross = kTileSide / kSide,
                       kPass = kBlockThreads / kAcross * kSide;
  using L = Scalar<float>;

  static CKPT_INLINE Fault mix(const Share& share, int thread) {
    const GpuJob& job = share.job;
    const Tiles tiles = job.tiles;
    const int tile = int((share.begin - job.start) / kBlockElements);
    const int64_t top = tiles.first_row + tile / tiles.across * kTileSide;
    const int64_t column = tile % tiles.across * kTileSide + thread % kAcross * kSide;
    const int64_t end = job.start + job.count;
    const bool packed = tiles.regular && job.aligned && !job.mix.wide && job.mix.role == kWeight;
    Fault fault = kNoFault;
    CKPT_NO_UNROLL
    for (int64_t row = top + thread / kAcross * kSide; row < top + kTileSide; row += kPass) {
      const int64_t index = row * tiles.columns + column;
      if (column >= tiles.columns || index >= end) break;
      const bool inside = index >= job.start && index + (kSide - 1) * tiles.columns + kSide <= end;
      if (packed && inside && square(job, row, column)) continue;
      CKPT_NO_UNROLL
      for (int i = 0; i < kSide * kSide; ++i) {
        const int64_t own = index + i / kSide * tiles.columns + i % kSide;
        if (column + i % kSide >= tiles.columns || own < job.start || own >= end) continue;
        fault = earlier(
            fault, job.mix.wide ? element<double>(job.mix, own) : element<float>(job.mix, own));
      }
    }
    return fault;
  }

  template <class Number>
  static CKPT_INLINE Fault element(const Mix& mix, int64_t index) {
    return mix_element<Number, Form::kWeighted, Multiplying<Number>>(mix, index);
  }

  // As mix_block: if any result is out of range, it stores none and returns false.
  static CKPT_INLINE bool square(const GpuJob& job, int64_t row, int64_t column) {
    const Mix& mix = job.mix;
    const int64_t columns = job.tiles.columns, index = row * columns + column;
    Sum<Form::kWeighted, L, kSide> sums[kSide] = {};
    float values[kSide][kSide];
    CKPT_NO_UNROLL
    for (int k = 0; k < job.term_count; ++k) {
      const Term term = job.terms[k];
      if (mix.inputs[term.input].is_product) {
        const Product product = *reinterpret_cast<const Product*>(term.data);
        const int64_t shift = product.first ? product.first / columns : 0;
        multiply<L, WideFactorReader>(product, row + shift, column, values);
      } else {
        Pack<float, kSide> packs[kSide];
        CKPT_UNROLL
        for (int i = 0; i < kSide; ++i) packs[i].load(term, index + i * columns);
        CKPT_UNROLL
        for (int i = 0; i < kSide; ++i) packs[i].read(term, values[i]);
      }
      CKPT_UNROLL
      for (int i = 0; i < kSide; ++i) {
        k == 0 ? sums[i].start(mix, 0, term.weight, values[i])
               : sums[i].add(mix, k, 0, term.weight, values[i]);
      }
    }
    bool in_range = true;
    CKPT_UNROLL
    for (int i = 0; i < kSide; ++i) {
      sums[i].finish(mix, 0, values[i]);
      in_range &= all_in_range<L>(values[i], mix.out_dtype);
    }
    if (!in_range) return false;
    CKPT_UNROLL
    for (int i = 0; i < kSide; ++i)
      store_pack(mix.out, mix.out_dtype, index + i * columns, values[i]);
    return true;
  }
};

}  // namespace ckpt
