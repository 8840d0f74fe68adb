#include "cpu/isa.h"

#include <stdexcept>

namespace ckpt {

static std::vector<Isa> detect() {
  std::vector<Isa> isas;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    isas.push_back({"avx512", &kAvx512Kernels});
  }
  if (avx2) isas.push_back({"avx2", &kAvx2Kernels});
#elif defined(__aarch64__)
  isas.push_back({"neon", &kNeonKernels});
#endif
  isas.push_back({"portable", &kPortableKernels});
  return isas;
}

const std::vector<Isa>& supported_isas() {
  static const std::vector<Isa> isas = detect();
  return isas;
}

const Kernels& kernels_for(const std::string& isa) {
  for (const Isa& candidate : supported_isas()) {
    if (isa == candidate.name) return *candidate.kernels;
  }
  throw std::invalid_argument("this processor does not run " + isa);
}

}  // namespace ckpt
