// Which elements of a delta a sparse merge keeps.
#pragma once

#include "core/rows.h"

namespace ckpt {
inline namespace CKPT_TARGET {

// A counter-based generator: the draw depends on the key and the element's index alone, so it is
// the same however work is split. The multipliers are MurmurHash3's.
template <class L, int N>
CKPT_INLINE void draw(uint64_t key, int64_t index, typename L::U32 (&draws)[N]) {
  using U32 = typename L::U32;
  static_assert((N * L::kWidth & (N * L::kWidth - 1)) == 0);
  const uint32_t first = uint32_t(index);
  const uint32_t high = uint32_t(key >> 32) + uint32_t(index >> 32);
  const auto begin = [](U32 x) {
    x *= 0x85ebca6bu;
    return x ^ (x >> 13);
  };
  if (__builtin_expect(first % (N * L::kWidth) == 0, 1)) {
    // The same as below: the elements' indices differ only in bits that the first has clear.
    const uint32_t seed = first ^ uint32_t(key);
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) draws[n] = begin(L::places(n) ^ (seed ^ seed >> 16)) + high;
  } else {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      const U32 low = first + L::places(n), seed = low ^ uint32_t(key);
      draws[n] = begin(seed ^ seed >> 16) + (low < first ? U32{} + (high + 1) : U32{} + high);
    }
  }
  CKPT_UNROLL
  for (int n = 0; n < N; ++n) {
    U32 x = (draws[n] ^ (draws[n] >> 15)) * 0xcc9e2d51u;
    x = (x ^ (x >> 13)) * 0xc2b2ae35u;
    draws[n] = x ^ (x >> 16);
  }
}

// Deltas are ranked by the bits of their absolute value in fp32.
template <class L, class Value>
CKPT_INLINE typename L::I32 magnitude_of(Value delta) {
  return bit_cast<typename L::I32>(L::template convert<typename L::F32>(delta)) & 0x7fffffff;
}

// Where a mask has factors, they scale the magnitudes that are ranked.
template <class L, int N>
CKPT_INLINE void scale_by_line(const Mask& mask, int64_t index, typename L::I32 (&magnitudes)[N]) {
  using F32 = typename L::F32;
  if (!mask.factors) return;
  typename L::Real factors[N];
  line_factors<L>(mask, index, factors);
  CKPT_UNROLL
  for (int n = 0; n < N; ++n) {
    const F32 scaled = bit_cast<F32>(magnitudes[n]) * L::template convert<F32>(factors[n]);
    magnitudes[n] = magnitude_of<L>(scaled);
  }
}

// Sets to zero the factors of the elements that rank above the cut or, without `Above`, the others.
template <class L, bool Above, int N>
CKPT_INLINE void drop_at(const Cut& cut, const typename L::I32 (&magnitudes)[N], int64_t index,
                         typename L::F32 (&factors)[N]) {
  using I32 = typename L::I32;
  if (cut.magnitude < 0) return;
  const typename L::F32 zero{};
  const auto drop = [&](int n, I32 most) {
    factors[n] = magnitudes[n] > most ? (Above ? zero : factors[n]) : (Above ? factors[n] : zero);
  };
  const int64_t winners = cut.index - index;  // of a tie
  const I32 tied = I32{} + int32_t(cut.magnitude);
  if (__builtin_expect(winners > 0 && winners < N * L::kWidth, 0)) {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      drop(n, L::places(n) < uint32_t(winners) ? tied - 1 : tied);
    }
    return;
  }
  const I32 most = I32{} + (int32_t(cut.magnitude) - (winners > 0));
  CKPT_UNROLL
  for (int n = 0; n < N; ++n) drop(n, most);
}

// An element beats a random other of its row as often as the share of them that it outranks. So
// its chance follows its rank exactly, and nothing is sorted. Of equals, the later wins.
template <class L, int N>
CKPT_INLINE void duel(const Mix& mix, int k, const typename L::I32 (&magnitudes)[N], int64_t index,
                      int count, const typename L::U32 (&draws)[N], typename L::F32 (&factors)[N]) {
  using I32 = typename L::I32;
  const Mask& mask = mix.masks[k];
  I32 rivals[N];
  typename L::Real base[N], values[N];
  choose_rivals<L>(mask, index, count, draws, rivals);
  load_scattered<L>(mix.inputs[0], index, rivals, base);
  load_scattered<L>(mix.inputs[k], index, rivals, values);
  CKPT_UNROLL
  for (int n = 0; n < N; ++n) {
    const I32 theirs = magnitude_of<L>(values[n] - base[n]);
    const I32 own = bit_cast<I32>(L::places(n));
    const auto loses = magnitudes[n] <= (rivals[n] < own ? theirs - 1 : theirs);
    factors[n] = loses & (draws[n] < uint32_t(mask.duel_below)) ? typename L::F32{} : factors[n];
  }
}

// For the elements of input k from `index` on: `scale` where its mask keeps one, and zero
// elsewhere. Any past the first `count` are padding.
template <class L, bool Duels, int N>
CKPT_INLINE void keep_factors(const Mix& mix, int k, float scale,
                              const typename L::I32 (&magnitudes)[N], int64_t index, int count,
                              typename L::F32 (&factors)[N]) {
  const Mask& mask = mix.masks[k];
  const typename L::F32 zero{};
  CKPT_UNROLL
  for (int n = 0; n < N; ++n) factors[n] = scale - zero;
  drop_at<L, false>(mask.keep, magnitudes, index, factors);
  drop_at<L, true>(mask.drop, magnitudes, index, factors);
  const bool duels = Duels && mask.duels && mask.duel_below > 0;
  if (mask.drop_below <= 0 && !duels) return;
  typename L::U32 draws[N];
  draw<L>(mask.key, index, draws);
  CKPT_UNROLL
  for (int n = 0; n < N; ++n) factors[n] = draws[n] < uint32_t(mask.drop_below) ? zero : factors[n];
  if constexpr (Duels) {
    if (duels) duel<L>(mix, k, magnitudes, index, count, draws, factors);
  }
}

// The variance of the inputs after the base, times the square of their number. It is in fp32
// whatever the accumulator, so that measuring and mixing rank alike.
template <class L, int N>
struct Spread {
  using F32 = typename L::F32;
  typename L::Real first[N] = {};
  F32 sum[N] = {}, squares[N] = {};

  CKPT_INLINE void add(int k, const typename L::Real (&values)[N]) {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      if (k == 1) first[n] = values[n];
      const F32 step = L::template convert<F32>(values[n] - first[n]);
      sum[n] += step, squares[n] += step * step;
    }
  }

  CKPT_INLINE void finish(const Mix& mix, typename L::I32 (&magnitudes)[N]) const {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      magnitudes[n] = magnitude_of<L>(float(mix.size - 1) * squares[n] - sum[n] * sum[n]);
    }
  }
};

}  // namespace CKPT_TARGET
}  // namespace ckpt
