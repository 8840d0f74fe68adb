// The loops behind the statistics of sparse merges: scores, their ranks, and the masses of deltas.
#pragma once

#include "core/scores.h"
#include "cpu/isa.h"
#include "cpu/vectors.h"

namespace ckpt {
inline namespace CKPT_TARGET {

template <class Floats, class Doubles>
struct Ranking {
  using U32 = typename Floats::U32;

  template <class L, int N, bool Scores>
  static int64_t fill_blocks(const Mix& shared, int k, int64_t i, int64_t end, uint32_t* out) {
    Mix mix = shared;
    const Tensor pair[] = {mix.inputs[0], mix.inputs[Scores ? 0 : k]};
    if (!Scores) mix.inputs = pair;
    for (; i + N * L::kWidth <= end; i += N * L::kWidth, out += N * L::kWidth) {
      typename L::I32 values[N];
      Scores ? load_scores<L>(mix, i, values) : load_magnitudes<L>(mix, 1, i, values);
      L::template write<int32_t>(reinterpret_cast<char*>(out), values);
    }
    return i;
  }

  template <bool Scores>
  static void fill(const Mix& mix, int k, int64_t begin, int64_t end, uint32_t* out) {
    const auto blocks = mix.wide                 ? fill_blocks<Doubles, 2, Scores>
                        : reads_only(mix, kBF16) ? fill_blocks<Only<Floats, kBF16>, 4, Scores>
                                                 : fill_blocks<Rounding<Floats>, 4, Scores>;
    // An fp64 difference of fp32 numbers rounds to their fp32 difference.
    const int64_t rest = blocks(mix, k, begin, end, out);
    if (rest < end) fill_blocks<Scalar<double>, 1, Scores>(mix, k, rest, end, out + (rest - begin));
  }

  static bool is_plain(const Mix& mix) {
    return mix.form == Form::kWeighted || mix.form == Form::kThinned;
  }

  static void scores(const Mix& mix, int64_t begin, int64_t end, uint32_t* out) {
    (is_plain(mix) ? fill<false> : fill<true>)(mix, 1, begin, end, out);
  }

  // Copies the scores from `low` to `high`, and counts those above.
  struct Collector {
    uint32_t low, high;
    uint32_t* next;
    U32 above{};

    CKPT_INLINE void add(U32 scores) {
      // All are below 2^31, so a difference has its top bit set when it is negative.
      const U32 over = high - scores;
      const uint32_t inside = Floats::signs(~over & (low - 1 - scores));
      above += over >> 31;
      Floats::compress(scores, inside, next);
      next += __builtin_popcount(inside);
    }

    CKPT_INLINE void add(const uint32_t* scores, int64_t count) {
      int64_t i = 0;
      for (U32 values; i + Floats::kWidth <= count; i += Floats::kWidth) {
        memcpy(&values, scores + i, sizeof values);
        add(values);
      }
      for (; i < count; ++i) {
        if (scores[i] > high) above[0] += 1;
        if (scores[i] >= low && scores[i] <= high) *next++ = scores[i];
      }
    }
  };

  // The commonest case goes straight from the loads, and so works while it waits for memory.
  static bool is_plain_bf16(const Mix& mix) {
    return mix.size == 2 && is_plain(mix) && reads_only(mix, kBF16);
  }

  static int64_t collect(const Mix& mix, int64_t i, int64_t end, uint32_t low, uint32_t high,
                         uint32_t* out, int64_t& above) {
    Collector collector{low, high, out};
    if (mix.size == 1) {
      collector.add(reinterpret_cast<const uint32_t*>(mix.inputs[0].data) + i, end - i), i = end;
    } else if (is_plain_bf16(mix)) {
      const Tensor pair[] = {mix.inputs[0], mix.inputs[1]};
      Mix local = mix;
      local.inputs = pair;
      for (typename Floats::I32 values[4]; i + 4 * Floats::kWidth <= end; i += 4 * Floats::kWidth) {
        load_magnitudes<Pairs<Floats>>(local, 1, i, values);
        CKPT_UNROLL
        for (const auto& own : values) collector.add(U32(own));
      }
    }
    for (alignas(64) uint32_t tile[kMassTile]; i < end; i += kMassTile) {
      const int64_t count = end - i < kMassTile ? end - i : kMassTile;
      scores(mix, i, i + count, tile);
      collector.add(tile, count);
    }
    for (int lane = 0; lane < Floats::kWidth; ++lane) above += collector.above[lane];
    return collector.next - out;
  }

  // A whole tile of a plain job of two bf16 inputs.
  static void weigh_bf16(const Mix& shared, int64_t index, Masses& masses) {
    using L = Only<Floats, kBF16>;
    constexpr int N = kSumLanes / L::kWidth;
    Mix mix = shared;
    const Tensor pair[] = {mix.inputs[0], mix.inputs[1]};
    const Mask masks[] = {mix.masks[0], mix.masks[1]};
    mix.inputs = pair, mix.masks = masks;
    typename L::F32 whole[N] = {}, kept[N] = {};
    for (int64_t i = index; i < index + kMassTile; i += kSumLanes) {
      typename L::I32 own[N];
      load_magnitudes<L>(mix, 1, i, own);
      add_masses<L, true>(mix, 1, own, own, i, kSumLanes, whole, kept);
    }
    masses.whole += total_of_lanes(whole), masses.kept += total_of_lanes(kept);
  }

  template <class L, bool Plain>
  static void weigh_tile(const Mix& mix, int k, const uint32_t* magnitudes, const uint32_t* joint,
                         int size, int64_t index, Masses& masses) {
    constexpr int N = kSumLanes / L::kWidth;
    typename L::F32 whole[N] = {}, kept[N] = {};
    for (int i = 0; i < size; i += kSumLanes) {
      typename L::I32 own[N], scores[N];
      L::template read<int32_t>(reinterpret_cast<const char*>(magnitudes + i), own);
      L::template read<int32_t>(reinterpret_cast<const char*>(joint + i), scores);
      add_masses<L, Plain>(mix, k, own, scores, index + i, size - i, whole, kept);
    }
    masses.whole += total_of_lanes(whole), masses.kept += total_of_lanes(kept);
  }

  static void weigh(const Mix& mix, int64_t begin, int64_t end, Masses* masses) {
    const auto add = mix.form == Form::kThinned ? weigh_tile<Floats, true>
                     : mix.wide                 ? weigh_tile<Doubles, false>
                                                : weigh_tile<Rounding<Floats>, false>;
    for (; is_plain_bf16(mix) && begin + kMassTile <= end; begin += kMassTile) {
      weigh_bf16(mix, begin, masses[1]);
    }
    alignas(64) uint32_t magnitudes[kMassTile], joint[kMassTile];
    for (int64_t tile = begin; tile < end; tile += kMassTile) {
      const int size = int(end - tile < kMassTile ? end - tile : kMassTile);
      for (int i = size; i % kSumLanes != 0; ++i) magnitudes[i] = joint[i] = 0;
      if (is_joint(mix)) fill<true>(mix, 1, tile, tile + size, joint);
      for (int k = 1; k < mix.size; ++k) {
        fill<false>(mix, k, tile, tile + size, magnitudes);
        add(mix, k, magnitudes, is_joint(mix) ? joint : magnitudes, size, tile, masses[k]);
      }
    }
  }
};

}  // namespace CKPT_TARGET
}  // namespace ckpt
