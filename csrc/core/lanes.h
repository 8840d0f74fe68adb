// The arithmetic is written once, over a Lanes type that says how wide a value is and how it moves
// to and from memory. Scalar is the one-lane case; cpu/vectors.h has the rest.
#pragma once

#include "core/table.h"

// Each instruction set compiles these templates in a namespace of its own. Otherwise the linker
// keeps one copy, perhaps the AVX one, and older processors die on it.
#ifndef CKPT_TARGET
#define CKPT_TARGET baseline
#endif

#ifdef __CUDA_ARCH__
#define CKPT_UNROLL _Pragma("unroll")
#define CKPT_NO_UNROLL _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define CKPT_UNROLL
#define CKPT_NO_UNROLL
#else
#define CKPT_UNROLL _Pragma("GCC unroll 16")
#define CKPT_NO_UNROLL _Pragma("GCC unroll 1")
#endif

namespace ckpt {
inline namespace CKPT_TARGET {

template <class To, class From>
CKPT_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class Number>
using WordOf = std::conditional_t<sizeof(Number) == 8, uint64_t, uint32_t>;

template <class Number>
constexpr WordOf<Number> kSignBit = WordOf<Number>{1} << (8 * sizeof(Number) - 1);

// Lanes may be for tensors of one dtype, which takes the choice between dtypes out of their loops.
constexpr int32_t kAnyDtype = -1;

template <class L>
CKPT_INLINE int32_t dtype_for(int32_t dtype) {
  return L::kOnlyDtype == kAnyDtype ? dtype : L::kOnlyDtype;
}

// Likewise for one operation, which frees the registers that only the others need.
constexpr int32_t kAnyOp = -1;

template <class L>
CKPT_INLINE int32_t op_for(int32_t op) {
  return L::kOnlyOp == kAnyOp ? op : L::kOnlyOp;
}

// `Number` is the accumulator: float or double.
template <class NumberType>
struct Scalar {
  using Number = NumberType;
  using Real = Number;
  using Bits = WordOf<Number>;
  using F32 = float;
  using U32 = uint32_t;
  using I32 = int32_t;
  static constexpr int kWidth = 1;
  static constexpr bool kNativeHalf = false;
  static constexpr bool kRounds = false;
  static constexpr bool kMultiplies = false;
  static constexpr int32_t kOnlyDtype = kAnyDtype;
  static constexpr int32_t kOnlyOp = kAnyOp;

  template <class To, class From>
  static CKPT_INLINE To convert(From from) {
    return static_cast<To>(from);
  }

  static CKPT_INLINE Real fma(Real a, Real b, Real c) {
    if constexpr (sizeof(Real) == 8) {
      return __builtin_fma(a, b, c);
    } else {
      return __builtin_fmaf(a, b, c);
    }
  }

  // `b`, unless `a` is greater, or less.
  static CKPT_INLINE Real greater(Real a, Real b) { return a > b ? a : b; }
  static CKPT_INLINE Real lesser(Real a, Real b) { return a < b ? a : b; }

  // Which elements of a block its nth value holds.
  static CKPT_INLINE U32 places(int n) { return n; }
  static CKPT_INLINE bool any_sign(Bits bits) { return bits & kSignBit<Number>; }

  // Reads N * kWidth values of type Stored, from any address.
  template <class Stored, class V, int N>
  static CKPT_INLINE void read(const char* from, V (&values)[N]) {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      Stored stored;
      memcpy(&stored, from + n * sizeof stored, sizeof stored);
      values[n] = static_cast<V>(stored);
    }
  }

  template <class Stored, class V, int N>
  static CKPT_INLINE void write(char* to, const V (&values)[N]) {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      const Stored stored = static_cast<Stored>(values[n]);
      memcpy(to + n * sizeof stored, &stored, sizeof stored);
    }
  }

  static CKPT_INLINE void prefetch(const char*, int) {}
};

}  // namespace CKPT_TARGET
}  // namespace ckpt
