#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/isa.h"

#define CKPT_TARGET avx2
CKPT_BEGIN_TARGET("avx2,fma,f16c,popcnt")
#include "cpu/kernels.h"
#include "cpu/x86.h"

namespace ckpt {
namespace {

// For each set of lanes, their numbers in order.
struct Choices {
  alignas(32) uint32_t lanes[256][8] = {};
  constexpr Choices() {
    for (int set = 0; set < 256; ++set) {
      for (int lane = 0, count = 0; lane < 8; ++lane) {
        if (set >> lane & 1) lanes[set][count++] = lane;
      }
    }
  }
};
constexpr Choices kChoices;

template <class Self>
struct Floats : Vectors<Self, float, 8> {
  using Real = VectorOf<float, 8>::type;
  using U32 = VectorOf<uint32_t, 8>::type;
  using U16 = VectorOf<uint16_t, 8>::type;
  using U8 = VectorOf<uint8_t, 8>::type;
  static constexpr bool kNativeHalf = true;
  static CKPT_INLINE Real fma(Real a, Real b, Real c) { return _mm256_fmadd_ps(a, b, c); }
  static CKPT_INLINE Real greater(Real a, Real b) { return _mm256_max_ps(a, b); }
  static CKPT_INLINE Real lesser(Real a, Real b) { return _mm256_min_ps(a, b); }
  static CKPT_INLINE uint32_t signs(U32 bits) { return _mm256_movemask_ps(__m256(bits)); }
  static CKPT_INLINE void compress(U32 values, uint32_t chosen, uint32_t* to) {
    const __m256i lanes = *reinterpret_cast<const __m256i*>(kChoices.lanes[chosen]);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                        _mm256_permutevar8x32_epi32(__m256i(values), lanes));
  }
  static CKPT_INLINE U32 extend(U16 v) { return U32(_mm256_cvtepu16_epi32(__m128i(v))); }
  static CKPT_INLINE U32 extend(U8 v) {
    return U32(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bit_cast<int64_t>(v))));
  }
  static CKPT_INLINE U16 pack16(U32 v) {
    const __m256i wide = __m256i(v);
    return U16(_mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
  }
  static CKPT_INLINE U8 pack8(U32 v) {
    const __m128i words = __m128i(pack16(v));
    return bit_cast<U8>(_mm_cvtsi128_si64(_mm_packus_epi16(words, words)));
  }
  static CKPT_INLINE Real from_half(U16 v) { return _mm256_cvtph_ps(__m128i(v)); }
  static CKPT_INLINE U16 to_half(Real v) { return U16(_mm256_cvtps_ph(v, 0)); }
};

struct Doubles : Vectors<Doubles, double, 4> {
  static CKPT_INLINE Real fma(Real a, Real b, Real c) { return _mm256_fmadd_pd(a, b, c); }
  static CKPT_INLINE Real greater(Real a, Real b) { return _mm256_max_pd(a, b); }
  static CKPT_INLINE Real lesser(Real a, Real b) { return _mm256_min_pd(a, b); }
  static CKPT_INLINE uint32_t signs(Bits bits) { return _mm256_movemask_pd(__m256d(bits)); }
  static CKPT_INLINE void split(__m256 floats, Real& low, Real& high) {
    low = _mm256_cvtps_pd(_mm256_castps256_ps128(floats));
    high = _mm256_cvtps_pd(_mm256_extractf128_ps(floats, 1));
  }
};

}  // namespace

const Kernels kAvx2Kernels = KernelSet<Cached<Floats>, Doubles, Streaming<Floats>>::kKernels;

}  // namespace ckpt
CKPT_END_TARGET
#endif
