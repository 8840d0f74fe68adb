// Lanes over GCC and Clang vector types. An instruction set overrides what they compile badly.
#pragma once

#include "core/inputs.h"
#include "core/statistics.h"

namespace ckpt {
inline namespace CKPT_TARGET {

template <class T, int Width>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * Width)));
};

// `Shim` is the class that derives from this one.
template <class Shim, class NumberType, int Width>
struct Vectors {
  template <class T>
  using Of = typename VectorOf<T, Width>::type;
  using Number = NumberType;
  using Real = Of<Number>;
  using Bits = Of<WordOf<Number>>;
  using F32 = Of<float>;
  using U32 = Of<uint32_t>;
  using I32 = Of<int32_t>;
  static constexpr int kWidth = Width;
  static constexpr bool kNativeHalf = false;
  static constexpr bool kRounds = false;
  static constexpr bool kMultiplies = false;
  static constexpr int32_t kOnlyDtype = kAnyDtype;
  static constexpr int32_t kOnlyOp = kAnyOp;

  template <class To, class From>
  static CKPT_INLINE To convert(From from) {
    return __builtin_convertvector(from, To);
  }

  static CKPT_INLINE Real fma(Real a, Real b, Real c) {
    for (int lane = 0; lane < Width; ++lane) {
      c[lane] = Scalar<Number>::fma(a[lane], b[lane], c[lane]);
    }
    return c;
  }

  // `b`, unless `a` is greater, or less.
  static CKPT_INLINE Real greater(Real a, Real b) { return a > b ? a : b; }
  static CKPT_INLINE Real lesser(Real a, Real b) { return a < b ? a : b; }

  // Twice as many floats, as two vectors of these lanes.
  template <class Twice>
  static CKPT_INLINE void split(Twice floats, Real& low, Real& high) {
    F32 halves[2];
    static_assert(sizeof halves == sizeof floats);
    memcpy(halves, &floats, sizeof halves);
    low = convert<Real>(halves[0]), high = convert<Real>(halves[1]);
  }

  static CKPT_INLINE U32 places(int n) {
    U32 numbers{};
    for (int lane = 0; lane < Width; ++lane) numbers[lane] = n * Width + lane;
    return numbers;
  }

  // Each lane's top bit, lane 0 lowest.
  static CKPT_INLINE uint32_t signs(Bits bits) {
    uint32_t all = 0;
    for (int lane = 0; lane < Width; ++lane) all |= bool(bits[lane] & kSignBit<Number>) << lane;
    return all;
  }

  static CKPT_INLINE bool any_sign(Bits bits) { return Shim::signs(bits) != 0; }

  // Writes the lanes whose bits are set one after another, and perhaps rubbish for the rest.
  static CKPT_INLINE void compress(U32 values, uint32_t chosen, uint32_t* to) {
    for (int lane = 0; lane < Width; ++lane) *to = values[lane], to += chosen >> lane & 1;
  }

  // Between 8- or 16-bit lanes and 32-bit ones that hold the same numbers.
  template <class Narrow>
  static CKPT_INLINE U32 extend(Narrow narrow) {
    return convert<U32>(narrow);
  }
  static CKPT_INLINE Of<uint16_t> pack16(U32 wide) { return convert<Of<uint16_t>>(wide); }
  static CKPT_INLINE Of<uint8_t> pack8(U32 wide) { return convert<Of<uint8_t>>(wide); }

  template <class V>
  static CKPT_INLINE void put(char* to, V stored) {
    memcpy(to, &stored, sizeof stored);
  }

  template <class Stored, class V, int N>
  static CKPT_INLINE void read(const char* from, V (&values)[N]) {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      Of<Stored> stored;
      memcpy(&stored, from + n * sizeof stored, sizeof stored);
      if constexpr (sizeof(Stored) < 4) {
        values[n] = Shim::extend(stored);
      } else {
        values[n] = __builtin_convertvector(stored, V);
      }
    }
  }

  template <class Stored, class V, int N>
  static CKPT_INLINE void write(char* to, const V (&values)[N]) {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      Of<Stored> stored;
      if constexpr (sizeof(Stored) == 1) {
        stored = Shim::pack8(values[n]);
      } else if constexpr (sizeof(Stored) == 2) {
        stored = Shim::pack16(values[n]);
      } else {
        stored = __builtin_convertvector(values[n], Of<Stored>);
      }
      Shim::put(to + n * sizeof stored, stored);
    }
  }

  // For a shim that sets kNativeHalf and has from_half and to_half.
  template <int N>
  static CKPT_INLINE void read_half(const char* from, Real (&values)[N]) {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      Of<uint16_t> stored;
      memcpy(&stored, from + n * sizeof stored, sizeof stored);
      values[n] = Shim::from_half(stored);
    }
  }

  template <int N>
  static CKPT_INLINE void write_half(char* to, const Real (&values)[N]) {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      const Of<uint16_t> stored = Shim::to_half(values[n]);
      Shim::put(to + n * sizeof stored, stored);
    }
  }

  static CKPT_INLINE void fence() {}

  // Hardware prefetchers stop at each page and follow only a few streams.
  static CKPT_INLINE void prefetch(const char* block, int bytes) {
    constexpr int kAhead = 2048;
    for (int line = 0; line < bytes; line += 64) __builtin_prefetch(block + kAhead + line);
  }
};

template <class L, int32_t D, int32_t O = kAnyOp>
struct Only : L {
  static constexpr int32_t kOnlyDtype = D;
  static constexpr int32_t kOnlyOp = O;
};

// For inputs that are cast to 16 bits as they are loaded. What is out of range becomes infinite.
template <class L>
struct Rounding : L {
  using Real = typename L::Real;
  static constexpr bool kRounds = true;

  template <int N>
  static CKPT_INLINE void round(const Tensor& input, int64_t index, Real (&values)[N]) {
    const int32_t dtype = input.rounded_to;
    if (dtype == kF16 && dtype_for<L>(input.dtype) == kBF16 &&
        fit_half<N / 2>(input.data + 2 * index))
      return;
    if (dtype == kF16) {
      CKPT_UNROLL
      for (int n = 0; n < N; ++n) {
        if constexpr (L::kNativeHalf) {
          values[n] = L::from_half(L::to_half(values[n]));
        } else {
          values[n] = through<Half>(values[n], kF16);
        }
      }
    } else if (dtype == kBF16) {
      CKPT_UNROLL
      for (int n = 0; n < N; ++n) values[n] = through<BFloat>(values[n], kBF16);
    }
  }

  // Whether fp16 holds some vectors of bf16 pairs exactly, as it does from 2^-17 up to 2^16. Nearly
  // all weights are there, and this test is cheaper than converting them.
  template <int N>
  static CKPT_INLINE bool fit_half(const char* from) {
    constexpr uint32_t kBoth = 0x10001, kLeast = 0x3700, kPast = 0x4780;
    typename L::U32 pairs[N], outside{};
    L::template read<uint32_t>(from, pairs);
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      // Each sum sets a half's top bit if its magnitude has reached the bound.
      const auto magnitudes = pairs[n] & 0x7fff * kBoth;
      outside |=
          ~(magnitudes + (0x8000 - kLeast) * kBoth) | (magnitudes + (0x8000 - kPast) * kBoth);
    }
    return !L::any_sign(outside | outside << 16);
  }

  template <class Format>
  static CKPT_INLINE Real through(Real value, int32_t dtype) {
    const auto magnitude = bit_cast<typename L::Bits>(value) & ~kSignBit<float>;
    const Real rounded = Format::template widen<L>(Format::template narrow<L>(value));
    return magnitude <= largest_in_range<float>(dtype) ? rounded : value * __builtin_inff();
  }
};

// For products of bf16 inputs that are cast to fp16, and known to be within its range. Only the
// smallest change, to multiples of 2^-24, which is the step between floats near 0.75.
template <class L>
struct HalfSteps : Only<L, kBF16> {
  static constexpr bool kRounds = true;

  template <int N>
  static CKPT_INLINE void round(const Tensor&, int64_t, typename L::Real (&values)[N]) {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) values[n] = L::fma(values[n], splat<L>(1), splat<L>(0.75)) - 0.75f;
  }
};

// For a job whose inputs and output are all bf16, the commonest by far. Even elements go to one
// vector and odd ones to the next, which takes shifts in place of shuffles. The order is undone on
// the way out.
template <class L, int32_t O = kAnyOp>
struct Pairs : Only<L, kBF16, O> {
  using U32 = typename L::U32;

  static CKPT_INLINE U32 places(int n) { return 2 * L::places(n / 2) + n % 2; }

  template <class Stored, class V, int N>
  static CKPT_INLINE void read(const char* from, V (&values)[N]) {
    if constexpr (std::is_same_v<V, U32>) {
      U32 pairs[N / 2];
      L::template read<uint32_t>(from, pairs);
      CKPT_UNROLL
      for (int n = 0; n < N / 2; ++n) {
        values[2 * n] = pairs[n];  // widening shifts the odd element out
        values[2 * n + 1] = pairs[n] >> 16;
      }
    }
  }

  template <class Stored, class V, int N>
  static CKPT_INLINE void write(char* to, const V (&values)[N]) {
    if constexpr (std::is_same_v<V, U32>) {
      U32 pairs[N / 2];
      CKPT_UNROLL
      for (int n = 0; n < N / 2; ++n) pairs[n] = values[2 * n] | values[2 * n + 1] << 16;
      L::template write<uint32_t>(to, pairs);
    }
  }
};

// Whether every input with any weight has this dtype, and is rounded to that one as it is loaded.
CKPT_INLINE bool reads_only(const Mix& mix, int32_t dtype, int32_t rounded_to = kF64) {
  for (int k = 0; k < mix.size; ++k) {
    const Tensor& input = mix.inputs[k];
    if (mix.weights[k] != 0 && (input.dtype != dtype || input.rounded_to != rounded_to))
      return false;
  }
  return true;
}

// Of kSumLanes floats or doubles, in order.
template <class Lanes>
CKPT_INLINE double total_of_lanes(const Lanes& lanes) {
  std::conditional_t<sizeof lanes == 8 * kSumLanes, double, float> values[kSumLanes];
  memcpy(values, &lanes, sizeof values);
  double sum = 0;
  for (const auto value : values) sum += value;
  return sum;
}

template <class Number, int Width>
struct PlainVectors : Vectors<PlainVectors<Number, Width>, Number, Width> {};

}  // namespace CKPT_TARGET
}  // namespace ckpt
