// What depends on the row or column that an element is in.
#pragma once

#include "core/inputs.h"

namespace ckpt {
inline namespace CKPT_TARGET {

// A mask's factors, for the elements from `index` on.
template <class L, int N>
CKPT_INLINE void line_factors(const Mask& mask, int64_t index, typename L::Real (&factors)[N]) {
  constexpr int kAll = N * L::kWidth;
  const double* const table = reinterpret_cast<const double*>(mask.factors);
  int64_t row = index / mask.row, column = index - row * mask.row;
  if (L::kWidth > 1 && column + kAll <= mask.row) {
    if (mask.by_column) {
      L::template read<double>(reinterpret_cast<const char*>(table + column), factors);
      return;
    }
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) factors[n] = splat<L>(table[row]);
    return;
  }
  typename L::Number each[kAll];
  for (int i = 0; i < kAll; ++i) {
    each[i] = typename L::Number(table[mask.by_column ? column : row]);
    if (++column == mask.row) column = 0, ++row;
  }
  memcpy(factors, each, sizeof each);
}

// For `count` elements from `index` on, another of its row, chosen evenly by `draws`; as an offset
// from `index`. An element that is alone in its row gets itself.
template <class L, int N>
CKPT_INLINE void choose_rivals(const Mask& mask, int64_t index, int count,
                               const typename L::U32 (&draws)[N], typename L::I32 (&rivals)[N]) {
  using U32 = typename L::U32;
  using I32 = typename L::I32;
  static_assert(kLongestDuelRow <= 1 << 16, "the products below must fit 32 bits");
  constexpr int kAll = N * L::kWidth;
  int64_t start = index / mask.row * mask.row;
  const auto last_from = [&](int64_t at) {
    return int32_t((mask.size - at < mask.row ? mask.size - at : mask.row) - 1);
  };
  I32 starts[N], lasts[N];  // of each element's row, and within it
  if (L::kWidth > 1 && index - start + kAll - 1 <= last_from(start)) {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      starts[n] = I32{} + int32_t(start - index), lasts[n] = I32{} + last_from(start);
    }
  } else {
    int32_t each[2][kAll];
    for (int i = 0; i < kAll; ++i) {
      if (index + i == start + mask.row) start += mask.row;
      each[0][i] = i < count ? int32_t(start - index) : 0;
      each[1][i] = i < count ? last_from(start) : 0;
    }
    memcpy(starts, each[0], sizeof starts), memcpy(lasts, each[1], sizeof lasts);
  }
  CKPT_UNROLL
  for (int n = 0; n < N; ++n) {
    // The golden ratio spreads any range of draws evenly. Then come the top 32 bits of a product.
    const U32 spread = draws[n] * 0x9e3779b1u, others = bit_cast<U32>(lasts[n]);
    const U32 choice = ((spread >> 16) * others + ((spread & 0xffffu) * others >> 16)) >> 16;
    const I32 rival = starts[n] + bit_cast<I32>(choice);
    const I32 own = bit_cast<I32>(L::places(n));
    rivals[n] = (rival >= own) & (lasts[n] > 0) ? rival + 1 : rival;
  }
}

}  // namespace CKPT_TARGET
}  // namespace ckpt
