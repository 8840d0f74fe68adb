// Moves adjacent elements between global memory and registers, in accesses of up to 16 bytes.
//
// Loading and converting are separate steps, so that a thread can start all its loads before it
// waits for any. The hardware converts wherever it gives the bytes of core/convert.h, as it does
// for every number in range.
#pragma once

#include "core/convert.h"

#ifdef __CUDA_ARCH__
#define CKPT_ARCH __CUDA_ARCH__
#else
#define CKPT_ARCH 0
#endif

namespace ckpt {

template <int Bytes>
struct alignas(Bytes < 16 ? Bytes : 16) Words {
  uint32_t at[Bytes / 4];
};

// `from` must be aligned as Words<Bytes> is. In PTX, since the compiler cannot tell that an address
// from a table is global, and volatile, so that it leaves the loads together.
template <int Bytes>
CKPT_INLINE void fetch(const char* from, uint32_t* to) {
#ifdef __CUDA_ARCH__
  if constexpr (Bytes > 16) {
    fetch<16>(from, to);
    fetch<Bytes - 16>(from + 16, to + 4);
  } else if constexpr (Bytes == 16) {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "l"(from));
  } else if constexpr (Bytes == 8) {
    asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
  } else if constexpr (Bytes == 4) {
    asm volatile("ld.global.u32 %0, [%1];" : "=r"(to[0]) : "l"(from));
  } else if constexpr (Bytes == 2) {
    asm volatile("ld.global.u16 %0, [%1];" : "=r"(to[0]) : "l"(from));
  } else {
    asm volatile("ld.global.u8 %0, [%1];" : "=r"(to[0]) : "l"(from));
  }
#else
  if constexpr (Bytes < 4) {
    to[0] = *reinterpret_cast<const std::conditional_t<Bytes == 2, uint16_t, uint8_t>*>(from);
  } else {
    const Words<Bytes> words = *reinterpret_cast<const Words<Bytes>*>(from);
    memcpy(to, words.at, Bytes);
  }
#endif
}

template <int Bytes>
CKPT_INLINE void put(char* to, const uint32_t* from) {
#ifdef __CUDA_ARCH__
  if constexpr (Bytes > 16) {
    put<16>(to, from);
    put<Bytes - 16>(to + 16, from + 4);
  } else if constexpr (Bytes == 16) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(from[0]), "r"(from[1]),
                 "r"(from[2]), "r"(from[3]));
  } else if constexpr (Bytes == 8) {
    asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(to), "r"(from[0]), "r"(from[1]));
  } else {
    asm volatile("st.global.u32 [%0], %1;" ::"l"(to), "r"(from[0]));
  }
#else
  Words<Bytes> words;
  memcpy(words.at, from, Bytes);
  *reinterpret_cast<Words<Bytes>*>(to) = words;
#endif
}

template <Dtype D>
using FormatOf = std::conditional_t<
    D == kBF16, BFloat,
    std::conditional_t<D == kF16, Half, std::conditional_t<D == kE4M3, E4M3, E5M2>>>;

// The two narrow floats in the low bits of `stored`.
template <Dtype D>
CKPT_INLINE void widen_pair(uint32_t stored, float (&pair)[2]) {
  if constexpr (CKPT_ARCH > 0 && D == kF16) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, "
        "high; }"
        : "=f"(pair[0]), "=f"(pair[1])
        : "r"(stored));
  } else if constexpr (CKPT_ARCH >= 890 && D == kE4M3) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(stored) : "h"(uint16_t(stored)));
    widen_pair<kF16>(stored, pair);
  } else if constexpr (item_size(D) == 1) {
    // e5m2 is the top byte of an fp16. So is e4m3 / 256, with a fifth exponent bit, set for NaN.
    uint32_t halves = (stored & 0xff) << 8 | (stored & 0xff00) << 16;
#ifdef __CUDA_ARCH__
    halves = __byte_perm(stored, 0, 0x1404);  // the same, in one instruction
#endif
    if constexpr (D == kE4M3) {
      const uint32_t magnitudes = halves >> 1 & 0x3f803f80;
      halves = (halves & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
    }
    widen_pair<kF16>(halves, pair);
    if constexpr (D == kE4M3) pair[0] *= 256, pair[1] *= 256;
  } else {
    CKPT_UNROLL
    for (int n = 0; n < 2; ++n) {
      pair[n] = FormatOf<D>::template widen<Scalar<float>>(stored >> 16 * n & 0xffff);
    }
  }
}

// Both numbers must be in the dtype's range.
template <Dtype D>
CKPT_INLINE uint32_t narrow_pair(float low, float high) {
  [[maybe_unused]] uint32_t word;
  [[maybe_unused]] uint16_t bytes;
  if constexpr (CKPT_ARCH >= 800 && D == kBF16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
  } else if constexpr (CKPT_ARCH >= 800 && D == kF16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
  } else if constexpr (CKPT_ARCH >= 890 && D == kE4M3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
    return bytes;
  } else if constexpr (CKPT_ARCH >= 890 && D == kE5M2) {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
    return bytes;
  } else {
    return FormatOf<D>::template narrow<Scalar<float>>(low) |
           FormatOf<D>::template narrow<Scalar<float>>(high) << 8 * item_size(D);
  }
}

// The values of N fetched elements, from element `first` on. Both are even.
template <Dtype D, class Number, int N>
CKPT_INLINE void decode(const uint32_t* words, int first, Number (&values)[N]) {
  CKPT_UNROLL
  for (int n = 0; n < N; ++n) {
    const int byte = (first + n) * item_size(D);
    if constexpr (D == kF64) {
      values[n] = bit_cast<double>(uint64_t{words[byte / 4 + 1]} << 32 | words[byte / 4]);
    } else if constexpr (D == kF32) {
      values[n] = bit_cast<float>(words[byte / 4]);
    } else if (n % 2 == 0) {
      float pair[2];
      widen_pair<D>(words[byte / 4] >> byte % 4 * 8, pair);
      values[n] = pair[0], values[n + 1] = pair[1];
    }
  }
}

template <Dtype D>
struct Tag {
  static constexpr Dtype kDtype = D;
};

// Calls visit(Tag<dtype>) for a dtype that is no wider than the accumulator, `Number`.
template <class Number, class Visit>
CKPT_INLINE void with_dtype(int32_t dtype, Visit visit) {
  if (dtype == kBF16) {
    visit(Tag<kBF16>{});
  } else if (dtype == kF16) {
    visit(Tag<kF16>{});
  } else if (dtype == kE4M3) {
    visit(Tag<kE4M3>{});
  } else if (dtype == kE5M2) {
    visit(Tag<kE5M2>{});
  } else if (sizeof(Number) == 4 || dtype == kF32) {
    visit(Tag<kF32>{});
  } else if constexpr (sizeof(Number) == 8) {
    visit(Tag<kF64>{});
  }
}

// Stores values that are all within the dtype's range, at an aligned `index`.
template <class Number, int N>
CKPT_INLINE void store_pack(char* tensor, int32_t dtype, int64_t index, const Number (&values)[N]) {
  with_dtype<Number>(dtype, [&](auto tag) {
    constexpr Dtype D = decltype(tag)::kDtype;
    uint32_t words[N * item_size(D) / 4] = {};
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      const int byte = n * item_size(D);
      if constexpr (D == kF64) {
        const uint64_t bits = bit_cast<uint64_t>(double(values[n]));
        words[byte / 4] = uint32_t(bits), words[byte / 4 + 1] = uint32_t(bits >> 32);
      } else if constexpr (D == kF32) {
        words[byte / 4] = bit_cast<uint32_t>(float(values[n]));
      } else if (n % 2 == 0) {
        words[byte / 4] |= narrow_pair<D>(to_f32_for_narrowing<Scalar<Number>>(values[n]),
                                          to_f32_for_narrowing<Scalar<Number>>(values[n + 1]))
                           << byte % 4 * 8;
      }
    }
    put<sizeof words>(tensor + index * item_size(D), words);
  });
}

// Elements of an input whose dtype only the table knows, and is no wider than `Number`.
template <class Number, int Elements>
struct Pack {
  uint32_t words[Elements * sizeof(Number) / 4];

  CKPT_INLINE void load(const Term& term, int64_t index) {
    if (term.dtype == kBF16 || term.dtype == kF16) {
      fetch<2 * Elements>(term.data + 2 * index, words);
    } else if (term.dtype > kF16) {
      fetch<Elements>(term.data + index, words);
    } else if (sizeof(Number) == 4 || term.dtype == kF32) {
      fetch<4 * Elements>(term.data + 4 * index, words);
    } else if constexpr (sizeof(Number) == 8) {
      fetch<8 * Elements>(term.data + 8 * index, words);
    }
  }

  CKPT_INLINE void read(const Term& term, Number (&values)[Elements]) const {
    with_dtype<Number>(term.dtype,
                       [&](auto tag) { decode<decltype(tag)::kDtype>(words, 0, values); });
  }
};

}  // namespace ckpt
