// The loops behind the statistics that are sums in fp64. They run in a fixed number of lanes,
// whatever the vector width, so that every instruction set gives the same bits.
#pragma once

#include "core/inputs.h"
#include "cpu/isa.h"
#include "cpu/vectors.h"

namespace ckpt {
inline namespace CKPT_TARGET {

template <class Floats, class Doubles>
struct Moments {
  using Real = typename Doubles::Real;
  static constexpr int kDoubles = kSumLanes / Doubles::kWidth;

  // Elements [begin, end) of input k as doubles, padded with `padding` to whole rows of lanes.
  static void widen(const Mix& mix, int k, int64_t begin, int64_t end, double padding,
                    double* out) {
    int64_t i = begin;
    for (; i + kSumLanes <= end; i += kSumLanes, out += kSumLanes) {
      Real values[kDoubles];
      mix.wide ? load_wide<Doubles>(mix, k, i, values)
               : load_wide<Rounding<Floats>>(mix, k, i, values);
      Doubles::template write<double>(reinterpret_cast<char*>(out), values);
    }
    for (int lane = 0; i < end && lane < kSumLanes; ++lane) {
      double value[1] = {padding};
      if (i + lane < end) load_input<Scalar<double>>(mix, k, i + lane, value);
      out[lane] = value[0];
    }
  }

  template <int N>
  static CKPT_INLINE void read(const double* from, Real (&values)[N]) {
    Doubles::template read<double>(reinterpret_cast<const char*>(from), values);
  }

  static void gram(const Mix& mix, int64_t begin, int64_t end, bool relative, double* scratch,
                   double* result) {
    if (mix.size == 2) return gram_of_two(mix, begin, end, relative, scratch, result);
    for (int first = 0; first < mix.size; first += kGramBand) {
      const int last = first + kGramBand < mix.size ? first + kGramBand : mix.size;
      gram_band(mix, begin, end, relative, first, last, scratch, result);
    }
  }

  // The commonest case: the same sums as gram_band's, with no tile of doubles in between.
  static void gram_of_two(const Mix& mix, int64_t begin, int64_t end, bool relative,
                          double* scratch, double* result) {
    if (reads_only(mix, kBF16, kF16)) {
      gram_of_two(add_pairs<HalfSteps<Floats>>, mix, begin, end, relative, scratch, result);
      // Then no input can have reached 2^16, where fp16 overflows.
      if (result[0] < 0x1p30 && result[3] < 0x1p30) return;
    }
    const auto add = mix.wide                 ? add_pairs<Doubles>
                     : reads_only(mix, kBF16) ? add_pairs<Only<Floats, kBF16>>
                     : reads_only(mix, kF16)  ? add_pairs<Only<Floats, kF16>>
                                              : add_pairs<Rounding<Floats>>;
    gram_of_two(add, mix, begin, end, relative, scratch, result);
  }

  static void gram_of_two(void (*add)(const Mix&, int64_t, int64_t, bool, double*), const Mix& mix,
                          int64_t begin, int64_t end, bool relative, double* scratch,
                          double* result) {
    double* const sums = scratch + 2 * kGramTile;
    memset(sums, 0, sizeof(double) * 3 * kSumLanes);
    const int64_t rest = end - (end - begin) % kSumLanes;
    add(mix, begin, rest, relative, sums);
    if (rest < end) {
      const Tensor padded[] = {{reinterpret_cast<char*>(scratch), kF64},
                               {reinterpret_cast<char*>(scratch + kGramTile), kF64}};
      for (int k = 0; k < 2; ++k) widen(mix, k, rest, end, 0, scratch + k * kGramTile);
      Mix tail = mix;
      tail.inputs = padded;
      add_pairs<Doubles>(tail, 0, kSumLanes, relative, sums);
    }
    for (int entry = 0; entry < 3; ++entry) {
      Real sum[kDoubles];
      read(sums + entry * kSumLanes, sum);
      result[entry + (entry > 0)] = total_of_lanes(sum);
    }
    result[1] = result[2];
  }

  template <class L>
  static void add_pairs(const Mix& mix, int64_t begin, int64_t end, bool relative, double* sums) {
    (relative ? sum_pairs<L, true> : sum_pairs<L, false>)(mix, begin, end, sums);
  }

  template <class L, bool Relative>
  static void sum_pairs(const Mix& shared, int64_t begin, int64_t end, double* sums) {
    const Tensor inputs[] = {shared.inputs[0], shared.inputs[1]};
    Mix mix = shared;
    mix.inputs = inputs;
    // As many lanes at a time as the registers hold sums for.
    constexpr int N = kDoubles < 4 ? kDoubles : 4, kLanes = N * Doubles::kWidth;
    constexpr int64_t kTile = N == kDoubles ? kStatisticsBlock : kGramTile;
    for (int64_t tile = begin; tile < end; tile += kTile) {
      const int64_t stop = tile + kTile < end ? tile + kTile : end;
      for (int lane = 0; lane < kSumLanes; lane += kLanes) {
        Real sum[3][N], a[N], b[N];
        CKPT_UNROLL
        for (int entry = 0; entry < 3; ++entry) read(sums + entry * kSumLanes + lane, sum[entry]);
        for (int64_t i = tile + lane; i < stop; i += kSumLanes) {
          load_wide<L>(mix, 0, i, a);
          load_wide<L>(mix, 1, i, b);
          CKPT_UNROLL
          for (int n = 0; n < N; ++n) {
            if constexpr (Relative) b[n] -= a[n];
            sum[0][n] = Doubles::fma(a[n], a[n], sum[0][n]);
            sum[1][n] = Doubles::fma(b[n], a[n], sum[1][n]);
            sum[2][n] = Doubles::fma(b[n], b[n], sum[2][n]);
          }
        }
        CKPT_UNROLL
        for (int entry = 0; entry < 3; ++entry) {
          Doubles::template write<double>(reinterpret_cast<char*>(sums + entry * kSumLanes + lane),
                                          sum[entry]);
        }
      }
    }
  }

  // Narrow floats are decoded in lanes of fp32, which are twice as many and have the hardware's
  // help.
  template <class L, int N>
  static CKPT_INLINE void load_wide(const Mix& mix, int k, int64_t index, Real (&values)[N]) {
    if constexpr (sizeof(typename L::Number) == 8) {
      load_input<L>(mix, k, index, values);
    } else {
      typename L::Real narrow[N * Doubles::kWidth / L::kWidth];
      load_input<L>(mix, k, index, narrow);
      CKPT_UNROLL
      for (int n = 0; n < N; n += 2) Doubles::split(narrow[n / 2], values[n], values[n + 1]);
    }
  }

  // Widens a tile of input k into its place in `scratch`; with `relative`, less input 0's.
  static CKPT_INLINE const double* tile_of(const Mix& mix, int k, int64_t index, int count,
                                           bool relative, double* scratch) {
    double* const tile = scratch + k * kGramTile;
    widen(mix, k, index, index + count, 0, tile);
    for (int i = 0; relative && k > 0 && i < count; ++i) tile[i] -= scratch[i];
    return tile;
  }

  // Rows [first, last) of the matrix, up to the diagonal, and their mirror image.
  static void gram_band(const Mix& mix, int64_t begin, int64_t end, bool relative, int first,
                        int last, double* scratch, double* result) {
    const int size = mix.size;
    double* const sums = scratch + size * kGramTile;
    memset(sums, 0, sizeof(double) * kSumLanes * (last - first) * last);
    for (int64_t tile = begin; tile < end; tile += kGramTile) {
      const int count = int(end - tile < kGramTile ? end - tile : kGramTile);
      double* lanes = sums;
      for (int a = 0; a < last; ++a) {
        const double* row = tile_of(mix, a, tile, count, relative, scratch);
        for (int b = 0; a >= first && b <= a; ++b, lanes += kSumLanes) {
          add_products(row, scratch + b * kGramTile, count, lanes);
        }
      }
    }
    const double* lanes = sums;
    for (int a = first; a < last; ++a) {
      for (int b = 0; b <= a; ++b, lanes += kSumLanes) {
        Real sum[kDoubles];
        read(lanes, sum);
        result[a * size + b] = result[b * size + a] = total_of_lanes(sum);
      }
    }
  }

  static CKPT_INLINE void add_products(const double* a, const double* b, int count, double* lanes) {
    Real sum[kDoubles], left[kDoubles], right[kDoubles];
    read(lanes, sum);
    for (int i = 0; i < count; i += kSumLanes) {
      read(a + i, left);
      read(b + i, right);
      CKPT_UNROLL
      for (int n = 0; n < kDoubles; ++n) sum[n] = Doubles::fma(left[n], right[n], sum[n]);
    }
    Doubles::template write<double>(reinterpret_cast<char*>(lanes), sum);
  }

  static Summary summarize(const Mix& mix, int64_t begin, int64_t end) {
    const Real zero{}, one = zero + 1, infinity = zero + __builtin_inf();
    Real sum[kDoubles] = {}, squares[kDoubles] = {};
    Real least = infinity, most = -infinity, nans = zero, finite = zero;
    double row[kGramTile];
    for (int64_t tile = begin; tile < end; tile += kGramTile) {
      const int count = int(end - tile < kGramTile ? end - tile : kGramTile);
      widen(mix, 0, tile, tile + count, __builtin_inf(), row);
      for (int i = 0; i < count; i += kSumLanes) {
        Real values[kDoubles];
        read(row + i, values);
        CKPT_UNROLL
        for (int n = 0; n < kDoubles; ++n) {
          const Real value = values[n];
          // NaN unless the value is finite, and no comparison with NaN holds.
          const Real checked = value + (value - value);
          const Real counted = checked == checked ? value : zero;
          nans += value != value ? one : zero;
          finite += checked == checked ? one : zero;
          least = checked < least ? checked : least;
          most = checked > most ? checked : most;
          sum[n] += counted;
          squares[n] = Doubles::fma(counted, counted, squares[n]);
        }
      }
    }
    Summary result{least[0], most[0], total_of_lanes(sum), total_of_lanes(squares), 0, 0};
    for (int lane = 0; lane < Doubles::kWidth; ++lane) {
      if (least[lane] < result.min) result.min = least[lane];
      if (most[lane] > result.max) result.max = most[lane];
      result.nans += int64_t(nans[lane]);
      result.finite += int64_t(finite[lane]);
    }
    return result;
  }

  // Adds each column's products to its matrix. The span is of whole rows.
  static void gram_by_column(const Mix& mix, int64_t begin, int64_t end, int64_t length,
                             bool relative, double* scratch, double* sums) {
    for (int64_t row = begin; row < end; row += length) {
      for (int64_t column = 0; column < length; column += kGramTile) {
        const int count = int(length - column < kGramTile ? length - column : kGramTile);
        for (int a = 0; a < mix.size; ++a) {
          const double* left = tile_of(mix, a, row + column, count, relative, scratch);
          for (int b = 0; b <= a; ++b) {
            const double* right = scratch + b * kGramTile;
            double* __restrict to = sums + (a * mix.size + b) * length + column;
            for (int i = 0; i < count; ++i) to[i] += left[i] * right[i];
          }
        }
      }
    }
  }

  // e^x for x <= 0, to about 1e-11 of itself. The library's would differ between processors.
  static CKPT_INLINE Real exp_of(Real x) {
    // Adding this rounds to a whole number, and leaves that as a biased exponent in the low bits.
    constexpr double kRounder = 0x1.8p52 + 1023, kLn2 = 0x1.62e42fefa39efp-1;
    const Real zero{};
    x = Doubles::greater(zero - 700, x);
    const Real shifted = Doubles::fma(x, zero + 1 / kLn2, zero + kRounder);
    const Real rest = Doubles::fma(shifted - kRounder, zero - kLn2, x);
    double coefficient = 1.0 / 362880;  // of the ninth power
    Real series = zero + coefficient;
    CKPT_UNROLL
    for (int power = 9; power > 0; --power) {
      series = Doubles::fma(series, rest, zero + (coefficient *= power));
    }
    using Bits = typename Doubles::Bits;
    return series * bit_cast<Real>(bit_cast<Bits>(shifted) << 52);
  }

  // Of a span, which `scratch` has room for twice.
  static Softmaxes softmaxes(const Mix& mix, int64_t begin, int64_t end, double* scratch) {
    constexpr double kPadding = -1e300;
    const int64_t padded = (end - begin + kSumLanes - 1) / kSumLanes * kSumLanes;
    double tops[2];
    for (int k = 0; k < 2; ++k) {
      widen(mix, k, begin, end, kPadding, scratch + k * padded);
      tops[k] = largest(scratch + k * padded, padded);
    }
    Real sums[3][kDoubles] = {}, base[kDoubles], model[kDoubles];
    for (int64_t i = 0; i < padded; i += kSumLanes) {
      read(scratch + i, base), read(scratch + padded + i, model);
      CKPT_UNROLL
      for (int n = 0; n < kDoubles; ++n) {
        const Real weight = exp_of(model[n] - tops[1]);
        sums[0][n] += exp_of(base[n] - tops[0]), sums[1][n] += weight;
        sums[2][n] = Doubles::fma(weight, model[n] - base[n], sums[2][n]);
      }
    }
    const double mass = total_of_lanes(sums[1]);
    return {tops[0] + __builtin_log(total_of_lanes(sums[0])), tops[1] + __builtin_log(mass),
            total_of_lanes(sums[2]) / mass};
  }

  static double largest(const double* from, int64_t count) {
    Real most[kDoubles], values[kDoubles];
    read(from, most);
    for (int64_t i = kSumLanes; i < count; i += kSumLanes) {
      read(from + i, values);
      CKPT_UNROLL
      for (int n = 0; n < kDoubles; ++n) most[n] = Doubles::greater(values[n], most[n]);
    }
    double lanes[kSumLanes], result = from[0];
    memcpy(lanes, most, sizeof lanes);
    for (const double lane : lanes) result = lane > result ? lane : result;
    return result;
  }
};

}  // namespace CKPT_TARGET
}  // namespace ckpt
