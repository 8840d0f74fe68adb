// Which elements of a delta a sparse merge keeps.
#pragma once

#include "core/lanes.h"

namespace ckpt {
inline namespace CKPT_TARGET {

// A counter-based generator: the draw depends on the key and the element's index alone, so it is
// the same however work is split. The multipliers are MurmurHash3's.
template <class L>
CKPT_INLINE typename L::U32 random_bits(uint64_t key, int64_t index, uint32_t further) {
  using U32 = typename L::U32;
  const U32 low = uint32_t(index) + further + L::lane_numbers();
  const U32 high = U32{} + (uint32_t(key >> 32) + uint32_t(index >> 32));
  U32 x = low ^ uint32_t(key);
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) + (low < uint32_t(index) ? high + 1u : high);
  x = (x ^ (x >> 15)) * 0xcc9e2d51u;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

// Deltas are ranked by the bits of their absolute value in fp32.
template <class L>
CKPT_INLINE typename L::U32 magnitude_of(typename L::Real delta) {
  return bit_cast<typename L::U32>(L::template convert<typename L::F32>(delta)) & 0x7fffffffu;
}

// Sets to zero the factors of the elements that rank above the cut or, without `Above`, the others.
template <class L, bool Above, int N>
CKPT_INLINE void drop_at(const Cut& cut, const typename L::U32 (&magnitudes)[N], int64_t index,
                         typename L::F32 (&factors)[N]) {
  if (cut.magnitude < 0) return;
  constexpr int kAll = N * L::kWidth;
  const int64_t ahead = cut.index - index;
  const int winners = ahead < 0 ? 0 : ahead > kAll ? kAll : int(ahead);  // of a tie
  const typename L::U32 tied = typename L::U32{} + uint32_t(cut.magnitude);
  const typename L::F32 zero{};
  CKPT_UNROLL
  for (int n = 0; n < N; ++n) {
    const auto least = L::lane_numbers() + n * L::kWidth < uint32_t(winners) ? tied : tied + 1u;
    factors[n] = magnitudes[n] >= least ? (Above ? zero : factors[n]) : (Above ? factors[n] : zero);
  }
}

// For the elements from `index` on: `scale` where the mask keeps one, and zero elsewhere.
template <class L, int N>
CKPT_INLINE void keep_factors(const Mask& mask, float scale, const typename L::U32 (&magnitudes)[N],
                              int64_t index, typename L::F32 (&factors)[N]) {
  const typename L::F32 zero{};
  CKPT_UNROLL
  for (int n = 0; n < N; ++n) factors[n] = scale - zero;
  drop_at<L, false>(mask.keep, magnitudes, index, factors);
  drop_at<L, true>(mask.drop, magnitudes, index, factors);
  if (mask.drop_below <= 0) return;
  CKPT_UNROLL
  for (int n = 0; n < N; ++n) {
    const auto draw = random_bits<L>(mask.key, index, n * L::kWidth);
    factors[n] = draw < uint32_t(mask.drop_below) ? zero : factors[n];
  }
}

}  // namespace CKPT_TARGET
}  // namespace ckpt
