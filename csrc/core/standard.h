// The little that the shared code needs of the standard library, which NVRTC comes without.
#pragma once

#ifndef __CUDACC_RTC__
#include <cstdint>
#include <cstring>
#include <type_traits>
#else
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned int;
using int64_t = long;
using uint64_t = unsigned long;

#define __builtin_fma ::fma
#define __builtin_fmaf ::fmaf
#define __builtin_fabs ::fabs

namespace std {
template <bool Condition, class Then, class Else>
struct conditional {
  using type = Then;
};
template <class Then, class Else>
struct conditional<false, Then, Else> {
  using type = Else;
};
template <bool Condition, class Then, class Else>
using conditional_t = typename conditional<Condition, Then, Else>::type;
}  // namespace std
#endif
