// The numeric contract, for a block of lanes and for one element.
#pragma once

#include "core/convert.h"
#include "core/masks.h"
#include "core/mix.h"

namespace ckpt {
inline namespace CKPT_TARGET {

template <class L>
CKPT_INLINE typename L::Real splat(double value) {
  return typename L::Number(value) - typename L::Real{};
}

template <class L, int N>
CKPT_INLINE void load_input(const Mix& mix, int k, int64_t index, typename L::Real (&values)[N]) {
  const Tensor input = mix.inputs[k];
  const int size = item_size(dtype_for<L>(input.dtype));
  L::prefetch(input.data + index * size, N * L::kWidth * size);
  load<L>(input.data, input.dtype, index, values);
  if constexpr (L::kRounds) L::round(input, index, values);
}

// A sum takes its inputs one by one, in order, so that each back end may load them its own way.
template <class L, int N>
struct WeightedSum {
  using Real = typename L::Real;
  using Bits = typename L::Bits;
  Real lead[N], sum[N];
  Bits differs[N];

  CKPT_INLINE void start(Real weight, const Real (&values)[N]) {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      lead[n] = values[n];
      sum[n] = weight * values[n];
      differs[n] = Bits{};
    }
  }

  CKPT_INLINE void add(const Mix&, int, int64_t, Real weight, const Real (&values)[N]) {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      // fma, not *+: every processor must round alike.
      sum[n] = L::fma(weight, values[n], sum[n]);
      differs[n] |= bit_cast<Bits>(values[n]) ^ bit_cast<Bits>(lead[n]);
    }
  }

  CKPT_INLINE void finish(const Mix& mix, Real (&results)[N]) const {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) results[n] = sum[n];
    if (mix.affine) {
      CKPT_UNROLL
      for (int n = 0; n < N; ++n) results[n] = differs[n] == 0 ? lead[n] : sum[n];
    }
  }
};

template <class L, int N>
struct SparseSum {
  using Real = typename L::Real;
  using Bits = typename L::Bits;
  Real base[N], total[N], gain[N], loss[N], gainers[N], losers[N];
  Bits differs[N];

  CKPT_INLINE void start(Real, const Real (&values)[N]) {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      base[n] = values[n];
      total[n] = gain[n] = loss[n] = gainers[n] = losers[n] = Real{};
      differs[n] = Bits{};
    }
  }

  // `values` are those of input k, from element `index` on.
  CKPT_INLINE void add(const Mix& mix, int k, int64_t index, Real weight, const Real (&values)[N]) {
    const Mask& mask = mix.masks[k];
    typename L::U32 magnitudes[N];
    typename L::F32 factors[N];
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) magnitudes[n] = magnitude_of<L>(values[n] - base[n]);
    keep_factors<L>(mask, float(mask.scale), magnitudes, index, factors);
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      // A product, not a choice, so that a NaN is never masked away.
      const Real term = (values[n] - base[n]) * L::template convert<Real>(factors[n]) * weight;
      differs[n] |= bit_cast<Bits>(values[n]) ^ bit_cast<Bits>(base[n]);
      total[n] += term;
      gain[n] = term > 0 ? gain[n] + term : gain[n];
      loss[n] = term < 0 ? loss[n] + term : loss[n];
      gainers[n] = term > 0 ? gainers[n] + weight : gainers[n];
      losers[n] = term < 0 ? losers[n] + weight : losers[n];
    }
  }

  CKPT_INLINE void finish(const Mix& mix, Real (&results)[N]) const {
    const Real zero{}, scale = splat<L>(mix.masks[0].scale);
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      Real delta = total[n];
      // The difference is zero, or NaN if any term is not finite.
      if (mix.op != kDeltas) delta = (total[n] >= 0 ? gain[n] : loss[n]) + (total[n] - total[n]);
      if (mix.op == kElectedMean) {
        const Real voters = total[n] >= 0 ? gainers[n] : losers[n];
        delta /= voters == 0 ? zero + 1 : voters;
      }
      results[n] = differs[n] == 0 ? base[n] : L::fma(scale, delta, base[n]);
    }
  }
};

template <class L, bool Sparse, int N>
using SumOf = std::conditional_t<Sparse, SparseSum<L, N>, WeightedSum<L, N>>;

template <class L, bool Sparse, int N>
CKPT_INLINE void evaluate(const Mix& mix, int64_t index, typename L::Real (&results)[N]) {
  if (mix.lead == mix.size) {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) results[n] = typename L::Real{};
    return;
  }
  SumOf<L, Sparse, N> sum;
  typename L::Real values[N];
  load_input<L>(mix, mix.lead, index, values);
  sum.start(splat<L>(mix.weights[mix.lead]), values);
  for (int k = mix.lead + 1; k < mix.size; ++k) {
    if (mix.weights[k] == 0) continue;
    load_input<L>(mix, k, index, values);
    sum.add(mix, k, index, splat<L>(mix.weights[k]), values);
  }
  sum.finish(mix, results);
}

template <class L, int N>
CKPT_INLINE bool all_in_range(const typename L::Real (&values)[N], int32_t dtype) {
  using Number = typename L::Number;
  const auto largest = largest_in_range<Number>(dtype);
  typename L::Bits excess{};
  CKPT_UNROLL
  for (int n = 0; n < N; ++n) {
    excess |= largest - (bit_cast<typename L::Bits>(values[n]) & ~kSignBit<Number>);
  }
  return !L::any_sign(excess);
}

// Computes and stores N * L::kWidth elements. If any is NaN or out of range it stores nothing and
// returns false, which leaves the inputs intact for mix_element even when the output is one of
// them.
template <class L, bool Sparse, int N>
CKPT_INLINE bool mix_block(const Mix& mix, int64_t index) {
  typename L::Real results[N];
  evaluate<L, Sparse>(mix, index, results);
  if (!all_in_range<L>(results, dtype_for<L>(mix.out_dtype))) return false;
  store<L>(mix.out, mix.out_dtype, index, results);
  return true;
}

// Whether a NaN or out-of-range `result` is only what every input holds, or else whose fault it is.
template <class Number>
CKPT_INLINE Fault judge(const Mix& mix, int64_t index, Number result) {
  using L = Scalar<Number>;
  Number lead[1];
  load_input<L>(mix, mix.lead, index, lead);
  bool same = true;
  int non_finite = -1, largest = mix.lead;
  double largest_term = 0;
  for (int k = mix.lead; k < mix.size; ++k) {
    if (mix.weights[k] == 0) continue;
    Number value[1];
    load_input<L>(mix, k, index, value);
    same &= value[0] == lead[0] || (value[0] != value[0] && lead[0] != lead[0]);
    if (non_finite < 0 && !all_in_range<L>(value, kF64)) non_finite = k;
    const double term = __builtin_fabs(mix.weights[k] * value[0]);
    if (term > largest_term) largest_term = term, largest = k;
  }
  if (same) {
    const bool nan = lead[0] != lead[0];
    const bool mask = lead[0] <= Number(-1e9) && result < 0;
    const bool infinity = non_finite >= 0 && result == lead[0] && mix.out_dtype != kE4M3;
    if (nan || mask || infinity) return kNoFault;
  }
  return non_finite >= 0 ? make_fault(index, non_finite, kNonFiniteInput)
                         : make_fault(index, largest, kOverflow);
}

// Computes and stores one element, whatever its value.
template <class Number, bool Sparse>
CKPT_INLINE Fault mix_element(const Mix& mix, int64_t index) {
  using L = Scalar<Number>;
  Number result[1];
  evaluate<L, Sparse>(mix, index, result);
  if (all_in_range<L>(result, mix.out_dtype)) {
    store<L>(mix.out, mix.out_dtype, index, result);
    return mix.role == kVariance && result[0] < 0 ? make_fault(index, mix.lead, kNegative)
                                                  : kNoFault;
  }
  const Fault fault = judge(mix, index, result[0]);
  store_special(mix.out, mix.out_dtype, index, result[0] != result[0], result[0] < 0);
  return fault;
}

// For kEqual: the first byte in [begin, end) at which an input differs from the one to be copied.
CKPT_INLINE Fault first_unequal(const Mix& mix, int64_t begin, int64_t end) {
  const char* lead = mix.inputs[mix.lead].data;
  Fault fault = kNoFault;
  for (int k = 0; k < mix.size; ++k) {
    if (k == mix.lead || mix.weights[k] == 0) continue;
    const char* other = mix.inputs[k].data;
    // A loop with no exit vectorises, and inputs nearly always agree.
    char differs = 0;
    for (int64_t i = begin; i < end; ++i) differs |= char(lead[i] ^ other[i]);
    if (!differs) continue;
    int64_t i = begin;
    while (i < end - 1 && lead[i] == other[i]) ++i;
    fault = earlier(fault, make_fault(i, k, kUnequal));
  }
  return fault;
}

}  // namespace CKPT_TARGET
}  // namespace ckpt
