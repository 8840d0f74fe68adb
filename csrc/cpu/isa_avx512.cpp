#ifdef __x86_64__
#ifndef __clang__
// GCC 12 warns about the undefined lanes inside its own intrinsics.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>

#include "cpu/isa.h"

#define CKPT_TARGET avx512
CKPT_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c,popcnt")
#include "cpu/kernels.h"
#include "cpu/x86.h"

namespace ckpt {
namespace {

template <class Self>
struct Floats : Vectors<Self, float, 16> {
  using Real = VectorOf<float, 16>::type;
  using U32 = VectorOf<uint32_t, 16>::type;
  using U16 = VectorOf<uint16_t, 16>::type;
  using U8 = VectorOf<uint8_t, 16>::type;
  static constexpr bool kNativeHalf = true;
  static CKPT_INLINE Real fma(Real a, Real b, Real c) { return _mm512_fmadd_ps(a, b, c); }
  static CKPT_INLINE Real greater(Real a, Real b) { return _mm512_max_ps(a, b); }
  static CKPT_INLINE Real lesser(Real a, Real b) { return _mm512_min_ps(a, b); }
  static CKPT_INLINE uint32_t signs(U32 bits) { return _mm512_movepi32_mask(__m512i(bits)); }
  static CKPT_INLINE void compress(U32 values, uint32_t chosen, uint32_t* to) {
    _mm512_storeu_si512(to, _mm512_maskz_compress_epi32(__mmask16(chosen), __m512i(values)));
  }
  static CKPT_INLINE U32 extend(U16 v) { return U32(_mm512_cvtepu16_epi32(__m256i(v))); }
  static CKPT_INLINE U32 extend(U8 v) { return U32(_mm512_cvtepu8_epi32(__m128i(v))); }
  static CKPT_INLINE U16 pack16(U32 v) { return U16(_mm512_cvtepi32_epi16(__m512i(v))); }
  static CKPT_INLINE U8 pack8(U32 v) { return U8(_mm512_cvtepi32_epi8(__m512i(v))); }
  static CKPT_INLINE Real from_half(U16 v) { return _mm512_cvtph_ps(__m256i(v)); }
  static CKPT_INLINE U16 to_half(Real v) { return U16(_mm512_cvtps_ph(v, 0)); }
};

struct Doubles : Vectors<Doubles, double, 8> {
  using U16 = Of<uint16_t>;
  using Vectors::extend;
  static CKPT_INLINE Real fma(Real a, Real b, Real c) { return _mm512_fmadd_pd(a, b, c); }
  static CKPT_INLINE Real greater(Real a, Real b) { return _mm512_max_pd(a, b); }
  static CKPT_INLINE Real lesser(Real a, Real b) { return _mm512_min_pd(a, b); }
  static CKPT_INLINE uint32_t signs(Bits bits) { return _mm512_movepi64_mask(__m512i(bits)); }
  static CKPT_INLINE void split(__m512 floats, Real& low, Real& high) {
    low = _mm512_cvtps_pd(_mm512_castps512_ps256(floats));
    high = _mm512_cvtps_pd(_mm512_extractf32x8_ps(floats, 1));
  }
  static CKPT_INLINE U32 extend(U16 v) { return U32(_mm256_cvtepu16_epi32(__m128i(v))); }
};

}  // namespace

const Kernels kAvx512Kernels = KernelSet<Cached<Floats>, Doubles, Streaming<Floats>>::kKernels;

}  // namespace ckpt
CKPT_END_TARGET
#endif
