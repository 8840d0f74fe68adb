// What the passes that measure take from each element.
#pragma once

#include "core/masks.h"

namespace ckpt {
inline namespace CKPT_TARGET {

// The magnitudes of input k's delta.
template <class L, int N>
CKPT_INLINE void load_magnitudes(const Mix& mix, int k, int64_t index,
                                 typename L::I32 (&magnitudes)[N]) {
  typename L::Real base[N], values[N];
  load_input<L>(mix, 0, index, base);
  load_input<L>(mix, k, index, values);
  CKPT_UNROLL
  for (int n = 0; n < N; ++n) magnitudes[n] = magnitude_of<L>(values[n] - base[n]);
}

// Whether an element's score depends on all the inputs.
CKPT_INLINE bool is_joint(const Mix& mix) { return mix.op == kVaried || mix.op == kShared; }

// What a job ranks its elements by. For kVaried that is their spread, and for kShared how many
// deltas are above their cuts. Otherwise it is the magnitude of input 1's delta, as its mask scales
// that.
template <class L, int N>
CKPT_INLINE void load_scores(const Mix& mix, int64_t index, typename L::I32 (&scores)[N]) {
  if (mix.op == kVaried) {
    Spread<L, N> spread;
    for (int k = 1; k < mix.size; ++k) {
      typename L::Real values[N];
      load_input<L>(mix, k, index, values);
      spread.add(k, values);
    }
    spread.finish(mix, scores);
  } else if (mix.op == kShared) {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) scores[n] = typename L::I32{};
    for (int k = 1; k < mix.size; ++k) {
      typename L::I32 magnitudes[N];
      typename L::F32 kept[N];
      load_magnitudes<L>(mix, k, index, magnitudes);
      keep_factors<L, false>(mix, k, 1, magnitudes, index, N * L::kWidth, kept);
      CKPT_UNROLL
      for (int n = 0; n < N; ++n) scores[n] += L::template convert<typename L::I32>(kept[n]);
    }
  } else {
    load_magnitudes<L>(mix, 1, index, scores);
    if (mix.form == Form::kThinnedByRow) scale_by_line<L>(mix.masks[1], index, scores);
  }
}

// Adds `count` elements of input k to the lanes of its Masses; the rest have magnitude zero. With
// `Plain`, the job is known to have no duels and no joint scores.
template <class L, bool Plain, int N>
CKPT_INLINE void add_masses(const Mix& mix, int k, const typename L::I32 (&magnitudes)[N],
                            const typename L::I32 (&joint_scores)[N], int64_t index, int count,
                            typename L::F32 (&whole)[N], typename L::F32 (&kept)[N]) {
  using F32 = typename L::F32;
  F32 factors[N];
  const bool varied = !Plain && mix.op == kVaried, shared = !Plain && mix.op == kShared;
  if (varied) {
    keep_factors<L, false>(mix, 0, 1, joint_scores, index, count, factors);
  } else {
    keep_factors<L, !Plain>(mix, k, 1, magnitudes, index, count, factors);
  }
  CKPT_UNROLL
  for (int n = 0; n < N; ++n) {
    F32 mass = bit_cast<F32>(magnitudes[n]);
    if (varied) mass *= mass;
    if (shared) {
      mass = L::places(n) < uint32_t(count) ? factors[n] : F32{};
      factors[n] = joint_scores[n] == 1 ? F32{} + 1 : F32{};
    }
    whole[n] += mass, kept[n] += mass * factors[n];
  }
}

}  // namespace CKPT_TARGET
}  // namespace ckpt
