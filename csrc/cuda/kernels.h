// The body behind each name in CKPT_KERNELS.
#pragma once

#include "cuda/measuring.h"
#include "cuda/mixing.h"
#include "cuda/multiplying.h"

namespace ckpt::bodies {

using follow_curve = FollowCurve;
using copy_bytes = CopyBytes;
using sum_f32 = SumAlike<kF32>;
using sum_bf16 = SumAlike<kBF16>;
using sum_f16 = SumAlike<kF16>;
using sum_e4m3 = SumAlike<kE4M3>;
using sum_e5m2 = SumAlike<kE5M2>;
using sum_any = SumAny;
using sum_sparse = SumSparse;
using sum_masked = SumMasked;
using sum_wide = SumWide;
using sum_products = SumProducts;
using gram = Gram;
using weigh = Weigh<true>;
using weigh_any = Weigh<false>;
using count = Count;
using locate = Locate;

}  // namespace ckpt::bodies
