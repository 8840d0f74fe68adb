#define CKPT_TARGET portable
#include "cpu/kernels.h"

namespace ckpt {

const Kernels kPortableKernels =
    KernelSet<PlainVectors<float, 4>, PlainVectors<double, 2>>::kKernels;

}  // namespace ckpt
