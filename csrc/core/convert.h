// Conversions between the six stored dtypes and the accumulator, rounding once to nearest-even.
#pragma once

#include "core/lanes.h"

namespace ckpt {
inline namespace CKPT_TARGET {

// A float with fewer exponent bits than fp32. Magnitudes from FirstSpecial up are inf or NaN.
template <class StoredType, int Mantissa, int Bias, uint32_t FirstSpecial>
struct Minifloat {
  using Stored = StoredType;
  static constexpr int kSignShift = 32 - 8 * sizeof(Stored);
  static constexpr int kShift = 23 - Mantissa;
  static constexpr uint32_t kSign = 0x80000000u >> kSignShift;
  static constexpr uint32_t kRebias = uint32_t{127 - Bias} << 23;
  static constexpr uint32_t kMinNormal = kRebias + (1u << 23);

  template <class L>
  static CKPT_INLINE typename L::F32 widen(typename L::U32 stored) {
    using U32 = typename L::U32;
    using F32 = typename L::F32;
    const U32 magnitude = stored & (kSign - 1);
    const U32 shifted = magnitude << kShift;
    // Subtracting normal numbers keeps clear of the processor's slow path for subnormals.
    const F32 subnormal = bit_cast<F32>(shifted + kMinNormal) - bit_cast<float>(kMinNormal);
    U32 wide = magnitude < (1u << Mantissa) ? bit_cast<U32>(subnormal) : shifted + kRebias;
    wide = magnitude >= FirstSpecial ? shifted | 0x7f800000u : wide;
    return bit_cast<F32>(wide | (stored & kSign) << kSignShift);
  }

  template <class L>
  static CKPT_INLINE typename L::U32 narrow(typename L::F32 value) {
    using U32 = typename L::U32;
    using F32 = typename L::F32;
    const U32 bits = bit_cast<U32>(value);
    const U32 magnitude = bits & 0x7fffffffu;
    const U32 odd = (magnitude >> kShift) & 1u;
    const U32 normal = (magnitude + ((1u << (kShift - 1)) - 1 - kRebias) + odd) >> kShift;
    // The last bit of this number is worth one subnormal step, so adding it does the rounding.
    constexpr uint32_t kRounder = kMinNormal + (uint32_t{kShift} << 23);
    const U32 subnormal =
        bit_cast<U32>(bit_cast<F32>(magnitude) + bit_cast<float>(kRounder)) - kRounder;
    return (magnitude < kMinNormal ? subnormal : normal) | ((bits >> kSignShift) & kSign);
  }
};

using Half = Minifloat<uint16_t, 10, 15, 0x7c00>;
using E4M3 = Minifloat<uint8_t, 3, 7, 0x7f>;
using E5M2 = Minifloat<uint8_t, 2, 15, 0x7c>;

struct BFloat {
  using Stored = uint16_t;

  template <class L>
  static CKPT_INLINE typename L::F32 widen(typename L::U32 stored) {
    return bit_cast<typename L::F32>(stored << 16);
  }

  template <class L>
  static CKPT_INLINE typename L::U32 narrow(typename L::F32 value) {
    const auto bits = bit_cast<typename L::U32>(value);
    return (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
  }
};

// An fp32 that rounds to every narrower dtype as `value` itself would.
template <class L>
CKPT_INLINE typename L::F32 to_f32_for_narrowing(typename L::Real value) {
  if constexpr (sizeof(typename L::Number) == 8) {
    // Round to odd at 13 bits: two more than fp16 has, and exact in fp32 wherever bf16 is not zero.
    constexpr uint64_t kDropped = (uint64_t{1} << 40) - 1;
    const auto bits = bit_cast<typename L::Bits>(value);
    value = bit_cast<typename L::Real>((((bits & kDropped) + kDropped) | bits) & ~kDropped);
  }
  return L::template convert<typename L::F32>(value);
}

template <class L, class Format, int N>
CKPT_INLINE void load_as(const char* from, typename L::Real (&values)[N]) {
  typename L::U32 stored[N];
  L::template read<typename Format::Stored>(from, stored);
  CKPT_UNROLL
  for (int n = 0; n < N; ++n) {
    values[n] = L::template convert<typename L::Real>(Format::template widen<L>(stored[n]));
  }
}

template <class L, class Format, int N>
CKPT_INLINE void store_as(char* to, const typename L::Real (&values)[N]) {
  typename L::U32 stored[N];
  CKPT_UNROLL
  for (int n = 0; n < N; ++n) {
    stored[n] = Format::template narrow<L>(to_f32_for_narrowing<L>(values[n]));
  }
  L::template write<typename Format::Stored>(to, stored);
}

// Loads N * L::kWidth elements of a tensor, from element `index` on.
template <class L, int N>
CKPT_INLINE void load(const char* tensor, int32_t dtype, int64_t index,
                      typename L::Real (&values)[N]) {
  dtype = dtype_for<L>(dtype);
  if (dtype == kBF16) {
    load_as<L, BFloat>(tensor + 2 * index, values);
  } else if (dtype == kF32) {
    L::template read<float>(tensor + 4 * index, values);
  } else if (dtype == kF16) {
    if constexpr (L::kNativeHalf) {
      L::read_half(tensor + 2 * index, values);
    } else {
      load_as<L, Half>(tensor + 2 * index, values);
    }
  } else if (dtype == kE4M3) {
    load_as<L, E4M3>(tensor + index, values);
  } else if (dtype == kE5M2) {
    load_as<L, E5M2>(tensor + index, values);
  } else if constexpr (sizeof(typename L::Number) == 8) {
    L::template read<double>(tensor + 8 * index, values);
  } else {
    __builtin_unreachable();
  }
}

// Stores values that are all within the dtype's range; store_special takes the others.
template <class L, int N>
CKPT_INLINE void store(char* tensor, int32_t dtype, int64_t index,
                       const typename L::Real (&values)[N]) {
  dtype = dtype_for<L>(dtype);
  if (dtype == kBF16) {
    store_as<L, BFloat>(tensor + 2 * index, values);
  } else if (dtype == kF32) {
    L::template write<float>(tensor + 4 * index, values);
  } else if (dtype == kF16) {
    if constexpr (L::kNativeHalf) {
      L::write_half(tensor + 2 * index, values);
    } else {
      store_as<L, Half>(tensor + 2 * index, values);
    }
  } else if (dtype == kE4M3) {
    store_as<L, E4M3>(tensor + index, values);
  } else if (dtype == kE5M2) {
    store_as<L, E5M2>(tensor + index, values);
  } else if constexpr (sizeof(typename L::Number) == 8) {
    L::template write<double>(tensor + 8 * index, values);
  }
}

// The bits of the largest accumulator value that rounds to a finite number of `dtype`.
template <class Number>
CKPT_INLINE WordOf<Number> largest_in_range(int32_t dtype) {
  using Word = WordOf<Number>;
  constexpr Word kInfinity = Word(sizeof(Number) == 8 ? 0x7ff0000000000000u : 0x7f800000u);
  // Each number is half-way from the largest value to the next; only e4m3fn's tie rounds down.
  if (dtype == kBF16) return bit_cast<Word>(Number(0x1.ffp127)) - 1;
  if (dtype == kF16) return bit_cast<Word>(Number(65520)) - 1;
  if (dtype == kE4M3) return bit_cast<Word>(Number(464));
  if (dtype == kE5M2) return bit_cast<Word>(Number(61440)) - 1;
  if constexpr (sizeof(Number) == 8) {
    if (dtype == kF32) return bit_cast<Word>(0x1.ffffffp127) - 1;
  }
  return kInfinity - 1;
}

// Stores NaN, or what an out-of-range number becomes: infinity, or +-448 in e4m3fn, which has none.
// Processors disagree on the bits of a computed NaN, so it is always the positive quiet one.
CKPT_INLINE void store_special(char* tensor, int32_t dtype, int64_t index, bool nan,
                               bool negative) {
  uint64_t bits;
  switch (dtype) {
    case kF64:
      bits = nan ? 0x7ff8000000000000u : 0x7ff0000000000000u;
      break;
    case kF32:
      bits = nan ? 0x7fc00000u : 0x7f800000u;
      break;
    case kBF16:
      bits = nan ? 0x7fc0u : 0x7f80u;
      break;
    case kF16:
      bits = nan ? 0x7e00u : 0x7c00u;
      break;
    case kE4M3:
      bits = nan ? 0x7fu : 0x7eu;
      break;
    default:
      bits = nan ? 0x7fu : 0x7cu;
  }
  const int size = item_size(dtype);
  if (negative && !nan) bits |= uint64_t{1} << (8 * size - 1);
  for (int byte = 0; byte < size; ++byte) tensor[index * size + byte] = char(bits >> 8 * byte);
}

}  // namespace CKPT_TARGET
}  // namespace ckpt
