// The CPU loops around core/ops.h. Each isa_*.cpp compiles them with its own lanes.
#pragma once

#include "core/ops.h"
#include "cpu/isa.h"
#include "cpu/measures.h"
#include "cpu/vectors.h"

namespace ckpt {
inline namespace CKPT_TARGET {

// Out of line, so that the rare path takes no registers from the block loops.
template <class Number, bool Sparse>
__attribute__((noinline)) Fault mix_elements(const Mix& mix, int64_t begin, int64_t end) {
  Fault fault = kNoFault;
  for (int64_t i = begin; i < end; ++i) fault = earlier(fault, mix_element<Number, Sparse>(mix, i));
  return fault;
}

// For a mix in which just two inputs have weight, as in any linear interpolation: moves those into
// the caller's local variables, which lets them stay in registers.
CKPT_INLINE void keep_two(Mix& mix, Tensor (&inputs)[2], double (&weights)[2]) {
  int second = mix.lead + 1;
  while (mix.weights[second] == 0) ++second;
  inputs[0] = mix.inputs[mix.lead], inputs[1] = mix.inputs[second];
  weights[0] = mix.weights[mix.lead], weights[1] = mix.weights[second];
  if (weights[1] == 0) __builtin_unreachable();
  mix.inputs = inputs, mix.weights = weights, mix.lead = 0, mix.size = 2;
}

// Blocks of N vectors, then single vectors of the lanes `Fine`, then single elements.
template <class L, bool Sparse, int N, class Fine = L, bool Two = false>
Fault mix_blocks(const Mix& shared, int64_t begin, int64_t end) {
  // Stores through char* may alias anything but a local whose address stays here.
  Mix mix = shared;
  Tensor inputs[2];
  double weights[2];
  if constexpr (Two) keep_two(mix, inputs, weights);
  const auto finer = [&shared](int64_t from, int64_t to) {
    if constexpr (N > 1) {
      return mix_blocks<Fine, Sparse, 1>(shared, from, to);
    } else {
      return mix_elements<typename L::Number, Sparse>(shared, from, to);
    }
  };
  constexpr int kBlock = N * L::kWidth;
  Fault fault = kNoFault;
  int64_t i = begin;
  for (; i + kBlock <= end; i += kBlock) {
    if (__builtin_expect(!mix_block<L, Sparse, N>(mix, i), 0))
      fault = earlier(fault, finer(i, i + kBlock));
  }
  return i < end ? earlier(fault, finer(i, end)) : fault;
}

template <class Floats, class Doubles, class StreamingFloats = Floats>
struct KernelSet {
  // This many vectors share each choice of dtype: as many as the registers hold.
  static constexpr int kUnroll = Floats::kWidth == 16 ? 8 : 4;

  static Fault mix(const Mix& mix, int64_t begin, int64_t end, bool bypass_cache) {
    if (mix.copies) return copy(mix, begin, end);
    if (mix.role == kVariance) return one_by_one(mix, begin, end);  // they are few and small
    if (is_sparse(mix.op)) {
      return mix.wide ? mix_blocks<Doubles, true, 1>(mix, begin, end)
                      : mix_blocks<Floats, true, 2>(mix, begin, end);
    }
    if (mix.wide) return mix_blocks<Doubles, false, 4>(mix, begin, end);
    const bool aligned = (uintptr_t(mix.out) + begin * item_size(mix.out_dtype)) % 64 == 0;
    if (!bypass_cache || !aligned) return sum<Floats>(mix, begin, end);
    const Fault fault = sum<StreamingFloats>(mix, begin, end);
    StreamingFloats::fence();
    return fault;
  }

  static bool mix_rounding(const Mix& mix, int64_t begin, int64_t end, bool bypass_cache) {
    if (is_sparse(mix.op)) return all_blocks<Rounding<Floats>, true, 2>(mix, begin, end);
    const bool aligned = (uintptr_t(mix.out) + begin * item_size(mix.out_dtype)) % 64 == 0;
    if (!bypass_cache || !aligned) return sum_rounding<Floats>(mix, begin, end);
    const bool done = sum_rounding<StreamingFloats>(mix, begin, end);
    StreamingFloats::fence();
    return done;
  }

  template <class L>
  static bool sum_rounding(const Mix& mix, int64_t begin, int64_t end) {
    const bool two = mix.size == 2 && mix.weights[0] != 0 && mix.weights[1] != 0;
    return two ? all_blocks<Rounding<L>, false, kUnroll, true>(mix, begin, end)
               : all_blocks<Rounding<L>, false, kUnroll>(mix, begin, end);
  }

  template <class L, bool Sparse, int N, bool Two = false>
  static bool all_blocks(const Mix& shared, int64_t begin, int64_t end) {
    static_assert(kRoundingBlock % (N * L::kWidth) == 0);
    Mix mix = shared;
    Tensor inputs[2];
    double weights[2];
    if constexpr (Two) keep_two(mix, inputs, weights);
    for (int64_t i = begin; i < end; i += N * L::kWidth) {
      if (!mix_block<L, Sparse, N>(mix, i)) return false;
    }
    return true;
  }

  static Fault one_by_one(const Mix& mix, int64_t begin, int64_t end) {
    if (is_sparse(mix.op)) {
      return (mix.wide ? mix_elements<double, true> : mix_elements<float, true>)(mix, begin, end);
    }
    return (mix.wide ? mix_elements<double, false> : mix_elements<float, false>)(mix, begin, end);
  }

  template <class L>
  static Fault sum(const Mix& mix, int64_t begin, int64_t end) {
    bool alike = true;
    int read = 0;
    for (int k = 0; k < mix.size; ++k) {
      if (mix.weights[k] != 0) ++read, alike &= mix.inputs[k].dtype == mix.out_dtype;
    }
    if (alike && mix.out_dtype == kBF16) return sum_alike<Pairs<L>, L>(mix, begin, end, read);
    if (alike && mix.out_dtype == kF16) return sum_alike<Only<L, kF16>, L>(mix, begin, end, read);
    return mix_blocks<L, false, kUnroll>(mix, begin, end);
  }

  template <class L, class Fine>
  static Fault sum_alike(const Mix& mix, int64_t begin, int64_t end, int read) {
    return read == 2 ? mix_blocks<L, false, kUnroll, Fine, true>(mix, begin, end)
                     : mix_blocks<L, false, kUnroll, Fine>(mix, begin, end);
  }

  static Fault copy(const Mix& mix, int64_t begin, int64_t end) {
    const Fault fault = mix.op == kEqual ? first_unequal(mix, begin, end) : kNoFault;
    const int size = item_size(mix.out_dtype);
    memmove(mix.out + begin * size, mix.inputs[mix.lead].data + begin * size, (end - begin) * size);
    return fault;
  }

  using M = Measures<Floats, Doubles>;
  static constexpr Kernels kKernels = {&mix,           &mix_rounding, &M::gram,      &M::summarize,
                                       &M::magnitudes, &M::count,     &M::add_masses};
};

}  // namespace CKPT_TARGET
}  // namespace ckpt
