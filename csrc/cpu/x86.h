// What the AVX2 and AVX-512 builds share.
#pragma once

#include "cpu/vectors.h"

namespace ckpt {
inline namespace CKPT_TARGET {

// Lanes whose stores bypass the cache, which spares memory the read of each line before it is
// overwritten. They need aligned addresses, and a fence before another thread may look.
template <template <class> class Shim>
struct Streaming : Shim<Streaming<Shim>> {
  template <class V>
  static CKPT_INLINE void put(char* to, V stored) {
    if constexpr (sizeof stored == 64) {
      _mm512_stream_si512(reinterpret_cast<__m512i*>(to), bit_cast<__m512i>(stored));
    } else if constexpr (sizeof stored == 32) {
      _mm256_stream_si256(reinterpret_cast<__m256i*>(to), bit_cast<__m256i>(stored));
    } else if constexpr (sizeof stored == 16) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to), bit_cast<__m128i>(stored));
    } else {
      _mm_stream_si64(reinterpret_cast<long long*>(to), bit_cast<long long>(stored));
    }
  }

  static CKPT_INLINE void fence() { _mm_sfence(); }
};

template <template <class> class Shim>
struct Cached : Shim<Cached<Shim>> {};

}  // namespace CKPT_TARGET
}  // namespace ckpt
