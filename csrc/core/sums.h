// The arithmetic of each form of job, for a block of lanes.
#pragma once

#include "core/masks.h"

namespace ckpt {
inline namespace CKPT_TARGET {

// A sum takes its inputs one by one, in order, so that each back end may load them its own way.
// `start` gets the first, and `add` input k; both from element `index` on.
template <Form F, class L, int N>
struct Sum;

template <class L, int N>
struct Sum<Form::kWeighted, L, N> {
  using Real = typename L::Real;
  using Bits = typename L::Bits;
  Real lead[N], sum[N];
  Bits differs[N];

  CKPT_INLINE void start(const Mix&, int64_t, Real weight, const Real (&values)[N]) {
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

  CKPT_INLINE void finish(const Mix& mix, int64_t, Real (&results)[N]) const {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) results[n] = sum[n];
    if (mix.affine) {
      CKPT_UNROLL
      for (int n = 0; n < N; ++n) results[n] = differs[n] == 0 ? lead[n] : sum[n];
    }
  }
};

// What the sums of deltas share.
template <class L, int N>
struct FromBase {
  using Real = typename L::Real;
  Real base[N];

  CKPT_INLINE void start(const Mix&, int64_t, Real, const Real (&values)[N]) {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) base[n] = values[n];
  }

  // Equal infinities have no delta. In a vector they give NaN, and so come here one by one.
  CKPT_INLINE Real delta(int n, Real value) const {
    if constexpr (L::kWidth == 1) {
      if (value == base[n]) return 0;
    }
    return value - base[n];
  }

  // With no delta it has the base's very bits, also for a negative zero.
  CKPT_INLINE Real moved(int n, Real scale, Real delta) const {
    return delta == 0 ? base[n] : L::fma(scale, delta, base[n]);
  }
};

// The total of some terms; and those that have its sign, zero counting as positive, and their
// weights.
template <class L, int N>
struct Vote {
  using Real = typename L::Real;
  Real total[N], gain[N], loss[N], gainers[N], losers[N];

  // From minus zero, since the compiler knows that adding that changes nothing.
  CKPT_INLINE void start() {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n)
      total[n] = gain[n] = loss[n] = gainers[n] = losers[n] = splat<L>(-0.0);
  }

  // A NaN goes to both sides.
  CKPT_INLINE void add(int n, Real term) {
    gain[n] += L::greater(Real{}, term), loss[n] += L::lesser(Real{}, term);
  }

  CKPT_INLINE void add_voter(int n, Real side, Real weight) {
    gainers[n] += side > 0 ? weight : Real{}, losers[n] += side < 0 ? weight : Real{};
  }

  CKPT_INLINE Real sum(int n) const { return total[n] >= 0 ? gain[n] : loss[n]; }
  CKPT_INLINE Real voters(int n) const { return total[n] >= 0 ? gainers[n] : losers[n]; }
};

template <class L, int N>
struct Voting : FromBase<L, N> {
  Vote<L, N> vote;

  CKPT_INLINE void start(const Mix& mix, int64_t index, typename L::Real weight,
                         const typename L::Real (&values)[N]) {
    FromBase<L, N>::start(mix, index, weight, values);
    vote.start();
  }
};

template <class L, int N, bool ByRow>
struct Thinned : Voting<L, N> {
  using Real = typename L::Real;
  using Voting<L, N>::vote;

  CKPT_INLINE void add(const Mix& mix, int k, int64_t index, Real weight, const Real (&values)[N]) {
    Real terms[N];
    typename L::I32 magnitudes[N];
    typename L::F32 factors[N];
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      terms[n] = this->delta(n, values[n]);
      magnitudes[n] = magnitude_of<L>(terms[n]);
    }
    if constexpr (ByRow) scale_by_line<L>(mix.masks[k], index, magnitudes);
    keep_factors<L, ByRow>(mix, k, float(mix.masks[k].scale), magnitudes, index, N * L::kWidth,
                           factors);
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      // A product, not a choice, so that a NaN is never masked away.
      terms[n] = terms[n] * L::template convert<Real>(factors[n]) * weight;
      vote.total[n] += terms[n];
    }
    if (op_for<L>(mix.op) == kDeltas) return;
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      vote.add(n, terms[n]);
      if (op_for<L>(mix.op) == kElectedMean) vote.add_voter(n, terms[n], weight);
    }
  }

  CKPT_INLINE void finish(const Mix& mix, int64_t, Real (&results)[N]) const {
    const Real scale = splat<L>(mix.masks[0].scale);
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      Real delta = op_for<L>(mix.op) == kDeltas ? vote.total[n] : vote.sum(n);
      if (op_for<L>(mix.op) == kElectedMean) {
        const Real voters = vote.voters(n);
        delta /= voters == 0 ? Real{} + 1 : voters;
      }
      results[n] = this->moved(n, scale, delta);
    }
  }
};

template <class L, int N>
struct Sum<Form::kThinned, L, N> : Thinned<L, N, false> {};

template <class L, int N>
struct Sum<Form::kThinnedByRow, L, N> : Thinned<L, N, true> {};

template <class L, int N>
struct Sum<Form::kByLine, L, N> : FromBase<L, N> {
  using Real = typename L::Real;
  Real total[N] = {};

  CKPT_INLINE void add(const Mix& mix, int k, int64_t index, Real, const Real (&values)[N]) {
    Real factors[N];
    line_factors<L>(mix.masks[k], index, factors);
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) total[n] = L::fma(factors[n], this->delta(n, values[n]), total[n]);
  }

  CKPT_INLINE void finish(const Mix& mix, int64_t index, Real (&results)[N]) const {
    line_factors<L>(mix.masks[0], index, results);
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      const Real base = this->base[n];
      results[n] = total[n] == 0 ? results[n] * base : L::fma(results[n], base, total[n]);
    }
  }
};

template <class L, int N>
struct Sum<Form::kClamped, L, N> : FromBase<L, N> {
  using Real = typename L::Real;
  Real held[N] = {};

  CKPT_INLINE void add(const Mix& mix, int k, int64_t, Real, const Real (&values)[N]) {
    const Real reach = splat<L>(mix.masks[k].scale);
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      const Real delta = this->delta(n, values[n]), base = this->base[n];
      const Real near = L::lesser(L::greater(values[n], base - reach), base + reach);
      // The difference is zero, or NaN if either input is not finite.
      held[n] = delta == 0 ? base : near - (delta - delta);
    }
  }

  CKPT_INLINE void finish(const Mix&, int64_t, Real (&results)[N]) const {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) results[n] = held[n];
  }
};

template <class L, int N>
struct Sum<Form::kVaried, L, N> : Voting<L, N> {
  using Real = typename L::Real;
  using Voting<L, N>::vote;
  Spread<L, N> spread;

  CKPT_INLINE void add(const Mix& mix, int k, int64_t, Real, const Real (&values)[N]) {
    const Real weight = splat<L>(mix.masks[k].scale);
    spread.add(k, values);
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      const Real delta = this->delta(n, values[n]);
      vote.total[n] += delta;
      vote.add(n, delta * weight);
      vote.add_voter(n, delta, weight);
    }
  }

  CKPT_INLINE void finish(const Mix& mix, int64_t index, Real (&results)[N]) const {
    const Real least_voters = splat<L>(1e-6);
    typename L::I32 magnitudes[N];
    typename L::F32 kept[N];
    spread.finish(mix, magnitudes);
    keep_factors<L, false>(mix, 0, 1, magnitudes, index, N * L::kWidth, kept);
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      const Real voters = vote.voters(n);
      const Real mean = vote.sum(n) / L::greater(voters, least_voters);
      results[n] = this->moved(n, L::template convert<Real>(kept[n]), mean);
    }
  }
};

template <class L, int N>
struct Sum<Form::kShared, L, N> : FromBase<L, N> {
  using Real = typename L::Real;
  Real total[N] = {}, scaled[N] = {}, count[N] = {};

  CKPT_INLINE void add(const Mix& mix, int k, int64_t index, Real, const Real (&values)[N]) {
    const Real scale = splat<L>(mix.masks[k].scale);
    Real deltas[N];
    typename L::I32 magnitudes[N];
    typename L::F32 kept[N];
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      deltas[n] = this->delta(n, values[n]);
      magnitudes[n] = magnitude_of<L>(deltas[n]);
    }
    keep_factors<L, false>(mix, k, 1, magnitudes, index, N * L::kWidth, kept);
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      const Real one = L::template convert<Real>(kept[n]), term = deltas[n] * one;
      count[n] += one, total[n] += term, scaled[n] += term * scale;
    }
  }

  CKPT_INLINE void finish(const Mix&, int64_t, Real (&results)[N]) const {
    CKPT_UNROLL
    for (int n = 0; n < N; ++n) {
      const Real delta = count[n] > 1 ? total[n] / count[n] : scaled[n];
      results[n] = this->moved(n, splat<L>(1), delta);
    }
  }
};

template <Form F>
struct FormTag {
  static constexpr Form kForm = F;
};

// Gives visit(FormTag<form>), for a form from `First` on.
template <Form First = Form::kWeighted, class Visit>
CKPT_INLINE auto with_form(Form form, Visit visit) {
  if constexpr (First != Form::kShared) {
    if (form != First)
      return with_form<static_cast<Form>(static_cast<int>(First) + 1)>(form, visit);
  }
  return visit(FormTag<First>{});
}

}  // namespace CKPT_TARGET
}  // namespace ckpt
