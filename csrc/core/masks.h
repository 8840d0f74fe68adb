// Which elements of a delta a sparse merge keeps.
#pragma once

#include "core/lanes.h"

namespace ckpt {
inline namespace CKPT_TARGET {

// A counter-based generator: the draw depends on the key and the element's index alone, so it is
// the same however work is split. The multipliers are MurmurHash3's.
template <class L>
CKPT_INLINE typename L::U32 random_bits(uint64_t key, int64_t index) {
  using U32 = typename L::U32;
  const U32 low = uint32_t(index) + L::lane_numbers();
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

// The least magnitude that ranks above the cut, for each lane.
template <class L>
CKPT_INLINE typename L::U32 threshold(const Cut& cut, int64_t index) {
  const int64_t ahead = cut.index - index;
  const typename L::U32 tied = typename L::U32{} + uint32_t(cut.magnitude);
  if (ahead >= L::kWidth) return tied;
  return L::lane_numbers() < uint32_t(ahead < 0 ? 0 : ahead) ? tied : tied + 1u;
}

// `scale` where the mask keeps the element, and zero elsewhere.
template <class L>
CKPT_INLINE typename L::F32 keep_factor(const Mask& mask, float scale, typename L::U32 magnitude,
                                        int64_t index) {
  const typename L::F32 zero{};
  typename L::F32 factor = scale - zero;
  if (mask.keep.magnitude >= 0) {
    factor = magnitude >= threshold<L>(mask.keep, index) ? factor : zero;
  }
  if (mask.drop.magnitude >= 0) {
    factor = magnitude >= threshold<L>(mask.drop, index) ? zero : factor;
  }
  if (mask.drop_below > 0) {
    factor = random_bits<L>(mask.key, index) < uint32_t(mask.drop_below) ? zero : factor;
  }
  return factor;
}

}  // namespace CKPT_TARGET
}  // namespace ckpt
