#ifdef __aarch64__
#include <arm_neon.h>

#define CKPT_TARGET neon
#include "cpu/kernels.h"

namespace ckpt {
namespace {

struct Floats : Vectors<Floats, float, 4> {
  using U16 = Of<uint16_t>;
  using Vectors::extend;
  static constexpr bool kNativeHalf = true;
  static CKPT_INLINE Real fma(Real a, Real b, Real c) {
    return Real(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
  }
  static CKPT_INLINE bool any_sign(Bits bits) { return vmaxvq_u32(uint32x4_t(bits)) >> 31; }
  static CKPT_INLINE U32 extend(U16 v) { return U32(vmovl_u16(uint16x4_t(v))); }
  static CKPT_INLINE U16 pack16(U32 v) { return U16(vmovn_u32(uint32x4_t(v))); }
  static CKPT_INLINE Real from_half(U16 v) { return Real(vcvt_f32_f16(float16x4_t(v))); }
  static CKPT_INLINE U16 to_half(Real v) { return U16(vcvt_f16_f32(float32x4_t(v))); }
};

}  // namespace

const Kernels kNeonKernels = KernelSet<Floats, PlainVectors<double, 2>>::kKernels;

}  // namespace ckpt
#endif
