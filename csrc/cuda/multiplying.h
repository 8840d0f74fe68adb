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

// Reads adjacent floats of a factor in one access.
struct WideFactorReader {
  template <int N>
  static CKPT_INLINE void right(const float* from, int, float (&values)[N]) {
    uint32_t words[N];
    fetch<4 * N>(reinterpret_cast<const char*>(from), words);
    decode<kF32>(words, 0, values);
  }

  struct Left {
    float numbers[kRankMultiple];
    CKPT_INLINE void read(const float* from) { right(from, 0, numbers); }
  };
};

struct SumProducts : Mixing<SumProducts> {
  static constexpr int kResidentBlocks = 2;
  static constexpr int kSide = 4, kAcross = kTileSide / kSide,
                       kPass = kBlockThreads / kAcross * kSide;
  using L = Scalar<float>;

  // Where a thread's first square starts.
  struct Corner {
    int64_t row;
    int column;
  };

  static CKPT_INLINE Corner corner_of(const Share& share, int thread) {
    const Tiles& tiles = share.job.tiles;
    const int tile = int((share.begin - share.job.start) / kBlockElements),
              across = int(tiles.across);
    return {tiles.first_row + tile / across * kTileSide + thread / kAcross * kSide,
            tile % across * kTileSide + thread % kAcross * kSide};
  }

  static CKPT_INLINE Fault mix(const Share& share, int thread) {
    const GpuJob& job = share.job;
    const auto [top, column] = corner_of(share, thread);
    if (column >= job.tiles.columns) return kNoFault;
    Unfinished unfinished = 0;
    CKPT_NO_UNROLL
    for (int pass = 0; pass < kTileSide / kPass; ++pass) {
      const int64_t row = top + pass * kPass, first = row * job.tiles.columns + column - job.start;
      if (first >= job.count) break;
      const bool packed =
          job.tiles.regular && job.aligned && !job.mix.wide && job.mix.role == kWeight;
      const bool inside =
          first >= 0 && first + (kSide - 1) * job.tiles.columns + kSide <= job.count;
      unfinished |= Unfinished{!(packed && inside && square(job, row, column))} << pass;
    }
    Fault fault = kNoFault;
    CKPT_NO_UNROLL
    for (int64_t row = top; unfinished; row += kPass, unfinished >>= 1) {
      if (!(unfinished & 1)) continue;
      CKPT_NO_UNROLL
      for (int i = 0; i < kSide * kSide; ++i) {
        const int64_t index = (row + i / kSide) * job.tiles.columns + column + i % kSide;
        if (column + i % kSide >= job.tiles.columns) continue;
        if (index < job.start || index >= job.start + job.count) continue;
        fault = earlier(
            fault, job.mix.wide ? element<double>(job.mix, index) : element<float>(job.mix, index));
      }
    }
    return fault;
  }

  template <class Number>
  static CKPT_INLINE Fault element(const Mix& mix, int64_t index) {
    return mix_element<Number, Form::kWeighted, Multiplying<Number>>(mix, index);
  }

  static CKPT_INLINE void load_square(const GpuJob& job, const Term& term, int64_t row, int column,
                                      float (&values)[kSide][kSide]) {
    if (job.mix.inputs[term.input].is_product) {
      multiply<L, WideFactorReader>(*reinterpret_cast<const Product*>(term.data), row, column,
                                    values);
      return;
    }
    Pack<float, kSide> packs[kSide];
    CKPT_UNROLL
    for (int i = 0; i < kSide; ++i) packs[i].load(term, (row + i) * job.tiles.columns + column);
    CKPT_UNROLL
    for (int i = 0; i < kSide; ++i) packs[i].read(term, values[i]);
  }

  // As mix_block, it stores nothing and returns false if a result is out of range. It does the same
  // where the inputs of an affine sum may be equal, since to follow that would take 32 registers.
  static CKPT_INLINE bool square(const GpuJob& job, int64_t row, int column) {
    const Mix not_affine{};
    Sum<Form::kWeighted, L, kSide> sums[kSide] = {};
    float values[kSide][kSide];
    CKPT_NO_UNROLL
    for (int k = 0; k < job.term_count; ++k) {
      const Term term = job.terms[k];
      load_square(job, term, row, column, values);
      CKPT_UNROLL
      for (int i = 0; i < kSide; ++i) {
        k == 0 ? sums[i].start(not_affine, 0, term.weight, values[i])
               : sums[i].add(not_affine, k, 0, term.weight, values[i]);
      }
    }
    bool ordinary = true;
    if (job.mix.affine) {
      const Term first = job.terms[0];
      if (job.mix.inputs[first.input].is_product) return false;
      CKPT_UNROLL
      for (int i = 0; i < kSide; ++i) {
        Pack<float, kSide> pack;
        float lead[kSide];
        pack.load(first, (row + i) * job.tiles.columns + column), pack.read(first, lead);
        CKPT_UNROLL
        for (int n = 0; n < kSide; ++n) ordinary &= lead[n] != values[i][n];
      }
    }
    CKPT_UNROLL
    for (int i = 0; i < kSide; ++i) {
      sums[i].finish(not_affine, 0, values[i]);
      ordinary &= all_in_range<L>(values[i], job.mix.out_dtype);
    }
    if (!ordinary) return false;
    CKPT_UNROLL
    for (int i = 0; i < kSide; ++i) {
      store_pack(job.mix.out, job.mix.out_dtype, (row + i) * job.tiles.columns + column, values[i]);
    }
    return true;
  }
};

}  // namespace ckpt
