// The numeric contract, for a block of lanes and for one element.
#pragma once

#include "core/sums.h"

namespace ckpt {
inline namespace CKPT_TARGET {

// A `Count` other than zero is the mix's size, and every input has weight.
template <class L, Form F, int Count = 0, int N>
CKPT_INLINE void evaluate(const Mix& mix, int64_t index, typename L::Real (&results)[N]) {
  if (mix.lead == mix.size) {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) results[n] = typename L::Real{};
    return;
  }
  Sum<F, L, N> sum;
  typename L::Real values[N];
  load_input<L>(mix, mix.lead, index, values);
  sum.start(mix, index, splat<L>(mix.weights[mix.lead]), values);
  if constexpr (Count > 0) {
    CKPT_UNROLL
    for (int k = 1; k < Count; ++k) {
      load_input<L>(mix, k, index, values);
      sum.add(mix, k, index, splat<L>(mix.weights[k]), values);
    }
  }
  for (int k = mix.lead + 1; Count == 0 && k < mix.size; ++k) {
    if (mix.weights[k] == 0) continue;
    load_input<L>(mix, k, index, values);
    sum.add(mix, k, index, splat<L>(mix.weights[k]), values);
  }
  sum.finish(mix, index, results);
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
template <class L, Form F, int N, int Count>
CKPT_INLINE bool mix_block(const Mix& mix, int64_t index) {
  typename L::Real results[N];
  evaluate<L, F, Count>(mix, index, results);
  if (!all_in_range<L>(results, dtype_for<L>(mix.out_dtype))) return false;
  store<L>(mix.out, mix.out_dtype, index, results);
  return true;
}

// Whether a NaN or out-of-range `result` is only what every input holds, or else whose fault it is.
template <class L, class Number>
CKPT_INLINE Fault judge(const Mix& mix, int64_t index, Number result) {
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
template <class Number, Form F, class L = Scalar<Number>>
CKPT_INLINE Fault mix_element(const Mix& mix, int64_t index) {
  Number result[1];
  evaluate<L, F>(mix, index, result);
  if (all_in_range<L>(result, mix.out_dtype)) {
    store<L>(mix.out, mix.out_dtype, index, result);
    return mix.role == kVariance && result[0] < 0 ? make_fault(index, mix.lead, kNegative)
                                                  : kNoFault;
  }
  const Fault fault = judge<L>(mix, index, result[0]);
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
