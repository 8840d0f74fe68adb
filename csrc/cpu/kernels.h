// The CPU loops around core/ops.h. Each isa_*.cpp compiles them with its own lanes.
#pragma once

#include "core/ops.h"
#include "cpu/isa.h"
#include "cpu/moments.h"
#include "cpu/products.h"
#include "cpu/ranking.h"
#include "cpu/vectors.h"

namespace ckpt {
inline namespace CKPT_TARGET {

// Out of line, so that the rare path takes no registers from the block loops.
template <class Number, Form F>
__attribute__((noinline)) Fault mix_elements(const Mix& mix, int64_t begin, int64_t end) {
  Fault fault = kNoFault;
  for (int64_t i = begin; i < end; ++i) fault = earlier(fault, mix_element<Number, F>(mix, i));
  return fault;
}

CKPT_INLINE int inputs_read(const Mix& mix) {
  int count = 0;
  for (int k = 0; k < mix.size; ++k) count += mix.weights[k] != 0;
  return count;
}

// The few inputs that have weight, as local variables, which lets them stay in registers.
template <Form F, int Count>
struct Few {
  Tensor inputs[Count];
  double weights[Count];
  Mask masks[Count];

  CKPT_INLINE void take_from(Mix& mix) {
    int k = mix.lead;
    CKPT_UNROLL
    for (int own = 0; own < Count; ++own, ++k) {
      while (mix.weights[k] == 0) ++k;
      inputs[own] = mix.inputs[k], weights[own] = mix.weights[k];
      if constexpr (F != Form::kWeighted) masks[own] = mix.masks[k];
    }
    mix.inputs = inputs, mix.weights = weights, mix.masks = masks, mix.lead = 0, mix.size = Count;
  }
};

// Computes whole blocks of N vectors up to one with a result out of range, and says where it ended.
// With `Halves`, bf16 inputs are cast to fp16 and give fp16, as in a third of all recipes.
template <class L, Form F, int N, int Count = 0, bool Halves = false>
__attribute__((noinline)) int64_t mix_blocks(const Mix& shared, int64_t i, int64_t end) {
  // Stores through char* may alias anything but a local whose address stays here.
  Mix mix = shared;
  Few<F, Count ? Count : 1> few;
  if constexpr (Count > 0) few.take_from(mix);
  if constexpr (Halves) {
    for (Tensor& input : few.inputs) input.dtype = kBF16, input.rounded_to = kF16;
    mix.out_dtype = kF16;
  }
  while (i + N * L::kWidth <= end && __builtin_expect(mix_block<L, F, N, Count>(mix, i), 1)) {
    i += N * L::kWidth;
  }
  return i;
}

struct Loop {
  int64_t (*blocks)(const Mix& mix, int64_t begin, int64_t end);
  int length;  // of a block
};

template <class L, Form F, int N, int Count = 0, bool Halves = false>
constexpr Loop loop_of() {
  static_assert(kRoundingBlock % (N * L::kWidth) == 0);
  return {&mix_blocks<L, F, N, Count, Halves>, N * L::kWidth};
}

template <class Floats, class Doubles, class StreamingFloats = Floats>
struct KernelSet {
  // This many vectors share each choice of dtype: as many as the registers hold.
  static constexpr int kUnroll = Floats::kWidth == 16 ? 8 : 4;
  static constexpr int kMaskedUnroll = 4;

  static Fault mix(const Mix& mix, int64_t begin, int64_t end, bool bypass_cache) {
    if (mix.copies) return copy(mix, begin, end);
    if (mix.role == kVariance) return one_by_one(mix, begin, end);  // they are few and small
    const bool streams = bypass_cache && can_stream(mix, begin);
    const Loop loop = mix.wide  ? wide_loop(mix)
                      : streams ? sum<StreamingFloats>(mix)
                                : fastest(mix);
    Fault fault = kNoFault;
    for (int64_t i = begin; (i = loop.blocks(mix, i, end)) < end; i += loop.length) {
      const int64_t stop = i + loop.length < end ? i + loop.length : end;
      const bool by_vector = mix.form == Form::kWeighted && !mix.wide;
      const int64_t rest = by_vector ? mix_blocks<Floats, Form::kWeighted, 1>(mix, i, stop) : i;
      if (rest < stop) fault = earlier(fault, one_by_one(mix, rest, stop));
    }
    if (streams) StreamingFloats::fence();
    return fault;
  }

  static bool mix_rounding(const Mix& mix, int64_t begin, int64_t end, bool bypass_cache) {
    const bool streams = bypass_cache && can_stream(mix, begin);
    const Loop loop = mix.form != Form::kWeighted ? masked(mix)
                      : streams                   ? rounding_sum<Rounding<StreamingFloats>>(mix)
                                                  : rounding_sum<Rounding<Floats>>(mix);
    const bool done = loop.blocks(mix, begin, end) == end;
    if (streams) StreamingFloats::fence();
    return done;
  }

  // Only a plain sum is fast enough to gain by it.
  static bool can_stream(const Mix& mix, int64_t begin) {
    return mix.form == Form::kWeighted &&
           (uintptr_t(mix.out) + begin * item_size(mix.out_dtype)) % 64 == 0;
  }

  static Fault one_by_one(const Mix& mix, int64_t begin, int64_t end) {
    return with_form(mix.form, [&](auto tag) {
      constexpr Form F = decltype(tag)::kForm;
      return (mix.wide ? mix_elements<double, F> : mix_elements<float, F>)(mix, begin, end);
    });
  }

  static Loop wide_loop(const Mix& mix) {
    return with_form(mix.form, [](auto tag) {
      constexpr Form F = decltype(tag)::kForm;
      return loop_of<Doubles, F, F == Form::kWeighted ? 4 : 1>();
    });
  }

  static Loop fastest(const Mix& mix) {
    if (mix.form == Form::kWeighted) return sum<Floats>(mix);
    // Loops of their own for bf16 would not repay their compile time in the portable build.
    if constexpr (Floats::kNativeHalf) {
      if (mix.out_dtype == kBF16 && reads_only(mix, kBF16)) return masked_bf16(mix);
    }
    return masked(mix);
  }

  static Loop masked_bf16(const Mix& mix) {
    if (mix.form == Form::kThinned) {
      return mix.op == kDeltas       ? thinned<Pairs<Floats, kDeltas>>(mix)
             : mix.op == kElectedSum ? thinned<Pairs<Floats, kElectedSum>>(mix)
                                     : thinned<Pairs<Floats, kElectedMean>>(mix);
    }
    if (inputs_read(mix) != 2) return masked(mix);
    if (mix.form == Form::kClamped) return loop_of<Pairs<Floats>, Form::kClamped, 4, 2>();
    if (mix.form != Form::kThinnedByRow || mix.op != kDeltas) return masked(mix);
    return loop_of<Only<Floats, kBF16, kDeltas>, Form::kThinnedByRow, 4, 2>();
  }

  template <class L>
  static Loop thinned(const Mix& mix) {
    const int read = inputs_read(mix);
    return read == 3   ? loop_of<L, Form::kThinned, kMaskedUnroll, 3>()
           : read == 4 ? loop_of<L, Form::kThinned, kMaskedUnroll, 4>()
                       : loop_of<L, Form::kThinned, kMaskedUnroll>();
  }

  static Loop masked(const Mix& mix) {
    return with_form<Form::kThinned>(mix.form, [](auto tag) {
      return loop_of<Rounding<Floats>, decltype(tag)::kForm, kMaskedUnroll>();
    });
  }

  template <class L>
  static Loop sum(const Mix& mix) {
    if (mix.out_dtype == kBF16 && reads_only(mix, kBF16)) return sum_of<Pairs<L>>(mix);
    if (mix.out_dtype == kF16 && reads_only(mix, kF16)) return sum_of<Only<L, kF16>>(mix);
    return loop_of<L, Form::kWeighted, kUnroll>();
  }

  template <class L>
  static Loop rounding_sum(const Mix& mix) {
    if (mix.out_dtype == kF16 && reads_only(mix, kBF16, kF16) && inputs_read(mix) == 2) {
      return loop_of<L, Form::kWeighted, kUnroll, 2, true>();
    }
    return loop_of<L, Form::kWeighted, kUnroll>();
  }

  template <class L>
  static Loop sum_of(const Mix& mix) {
    return inputs_read(mix) == 2 ? loop_of<L, Form::kWeighted, kUnroll, 2>()
                                 : loop_of<L, Form::kWeighted, kUnroll>();
  }

  static Fault copy(const Mix& mix, int64_t begin, int64_t end) {
    const Fault fault = mix.op == kEqual ? first_unequal(mix, begin, end) : kNoFault;
    const int size = item_size(mix.out_dtype);
    memmove(mix.out + begin * size, mix.inputs[mix.lead].data + begin * size, (end - begin) * size);
    return fault;
  }

  static void multiply(const Product& product, int32_t dtype, int64_t begin, int64_t end,
                       char* out) {
    (dtype == kF64 ? Multiplier<Doubles>::rows : Multiplier<Floats>::rows)(product, begin, end,
                                                                           out);
  }

  using M = Moments<Floats, Doubles>;
  using R = Ranking<Floats, Doubles>;
  static constexpr Kernels kKernels = {
      &mix,          &mix_rounding, &multiply,  &M::gram,    &M::gram_by_column,
      &M::softmaxes, &M::summarize, &R::scores, &R::collect, &R::weigh};
};

}  // namespace CKPT_TARGET
}  // namespace ckpt
