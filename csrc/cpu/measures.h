// The loops behind the statistics. Sums run in a fixed number of lanes, whatever the vector width,
// so that every instruction set gives the same bits.
#pragma once

#include "core/masks.h"
#include "core/ops.h"
#include "cpu/isa.h"
#include "cpu/vectors.h"

namespace ckpt {
inline namespace CKPT_TARGET {

template <class Floats, class Doubles>
struct Measures {
  using Real = typename Doubles::Real;
  using F32 = typename Floats::F32;
  using U32 = typename Floats::U32;
  static constexpr int kDoubles = kSumLanes / Doubles::kWidth;

  // Elements [begin, end) of input k as doubles, padded with `padding` to whole rows of lanes.
  static void widen(const Mix& mix, int k, int64_t begin, int64_t end, double padding,
                    double* out) {
    int64_t i = begin;
    for (; i + kSumLanes <= end; i += kSumLanes, out += kSumLanes) {
      Real values[kDoubles];
      load_input<Doubles>(mix, k, i, values);
      Doubles::template write<double>(reinterpret_cast<char*>(out), values);
    }
    for (int lane = 0; i < end && lane < kSumLanes; ++lane) {
      double value[1] = {padding};
      if (i + lane < end) load_input<Scalar<double>>(mix, k, i + lane, value);
      out[lane] = value[0];
    }
  }

  static CKPT_INLINE void read(const double* from, Real (&values)[kDoubles]) {
    Doubles::template read<double>(reinterpret_cast<const char*>(from), values);
  }

  template <class Lanes>
  static double total(const Lanes& lanes) {
    std::conditional_t<sizeof lanes == 8 * kSumLanes, double, float> values[kSumLanes];
    memcpy(values, &lanes, sizeof values);
    double sum = 0;
    for (const auto value : values) sum += value;
    return sum;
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
    double* const sums = scratch + 2 * kGramTile;
    memset(sums, 0, sizeof(double) * 3 * kSumLanes);
    const int32_t dtype = mix.inputs[0].dtype == mix.inputs[1].dtype ? mix.inputs[0].dtype : kBytes;
    const int64_t rest = end - (end - begin) % kSumLanes;
    const bool rounds = mix.inputs[0].rounded_to != kF64 || mix.inputs[1].rounded_to != kF64;
    auto add = mix.wide ? add_pairs<Doubles>
               : rounds ? add_pairs<Rounding<Floats>>
                        : add_pairs<Floats>;
    if (dtype == kF16 && !rounds) add = add_pairs<Only<Floats, kF16>>;
    if (dtype == kBF16) {
      add = rounds ? add_pairs<Rounding<Only<Floats, kBF16>>> : add_pairs<Only<Floats, kBF16>>;
    }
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
      result[entry + (entry > 0)] = total(sum);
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
    Real sum[3][kDoubles], a[kDoubles], b[kDoubles];
    memcpy(sum, sums, sizeof sum);
    for (int64_t i = begin; i < end; i += kSumLanes) {
      load_wide<L>(mix, 0, i, a);
      load_wide<L>(mix, 1, i, b);
      CKPT_UNROLL
      for (int n = 0; n < kDoubles; ++n) {
        if constexpr (Relative) b[n] -= a[n];
        sum[0][n] = Doubles::fma(a[n], a[n], sum[0][n]);
        sum[1][n] = Doubles::fma(b[n], a[n], sum[1][n]);
        sum[2][n] = Doubles::fma(b[n], b[n], sum[2][n]);
      }
    }
    memcpy(sums, sum, sizeof sum);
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
        double* row = scratch + a * kGramTile;
        widen(mix, a, tile, tile + count, 0, row);
        if (relative && a > 0) {
          for (int i = 0; i < count; ++i) row[i] -= scratch[i];
        }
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
        result[a * size + b] = result[b * size + a] = total(sum);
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
    Summary result{least[0], most[0], total(sum), total(squares), 0, 0};
    for (int lane = 0; lane < Doubles::kWidth; ++lane) {
      if (least[lane] < result.min) result.min = least[lane];
      if (most[lane] > result.max) result.max = most[lane];
      result.nans += int64_t(nans[lane]);
      result.finite += int64_t(finite[lane]);
    }
    return result;
  }

  template <class L, int N>
  static CKPT_INLINE int64_t magnitude_blocks(const Mix& mix, int64_t i, int64_t end,
                                              uint32_t*& out) {
    for (; i + N * L::kWidth <= end; i += N * L::kWidth, out += N * L::kWidth) {
      typename L::Real base[N], values[N];
      typename L::U32 bits[N];
      load_input<L>(mix, 0, i, base);
      load_input<L>(mix, 1, i, values);
      CKPT_UNROLL
      for (int n = 0; n < N; ++n) bits[n] = magnitude_of<L>(values[n] - base[n]);
      L::template write<uint32_t>(reinterpret_cast<char*>(out), bits);
    }
    return i;
  }

  static void magnitudes(const Mix& mix, int64_t begin, int64_t end, uint32_t* out) {
    const int64_t rest = mix.wide ? magnitude_blocks<Doubles, 4>(mix, begin, end, out)
                                  : magnitude_blocks<Floats, 4>(mix, begin, end, out);
    // An fp64 difference of fp32 numbers rounds to their fp32 difference.
    magnitude_blocks<Scalar<double>, 1>(mix, rest, end, out);
  }

  static int64_t count(const uint32_t* magnitudes, int size, uint32_t low, uint32_t high, int shift,
                       Bin* bins) {
    constexpr int kRun = 64;
    U32 above{};
    int i = 0;
    const auto add = [=](uint32_t magnitude) {
      Bin& bin = bins[(magnitude - low) >> shift];
      ++bin.count;
      bin.bits |= magnitude - low;
    };
    for (; i + kRun <= size; i += kRun) {
      U32 values[kRun / Floats::kWidth];
      Floats::template read<uint32_t>(reinterpret_cast<const char*>(magnitudes + i), values);
      uint64_t inside = 0;
      CKPT_UNROLL
      for (int n = 0; n < kRun / Floats::kWidth; ++n) {
        // All are below 2^31, so a difference has its top bit set when it is negative.
        const U32 over = high - values[n];
        above += over >> 31;
        inside |= uint64_t{Floats::signs(~(over | (values[n] - low)))} << n * Floats::kWidth;
      }
      for (; inside; inside &= inside - 1) add(magnitudes[i + __builtin_ctzll(inside)]);
    }
    int64_t result = 0;
    for (; i < size; ++i) {
      result += magnitudes[i] > high;
      if (magnitudes[i] >= low && magnitudes[i] <= high) add(magnitudes[i]);
    }
    for (int lane = 0; lane < Floats::kWidth; ++lane) result += above[lane];
    return result;
  }

  static void add_masses(uint32_t* magnitudes, int size, const Mask& mask, int64_t index,
                         Masses& masses) {
    constexpr int kFloats = kSumLanes / Floats::kWidth;
    for (int i = size; i % kSumLanes != 0; ++i) magnitudes[i] = 0;
    F32 whole[kFloats] = {}, kept[kFloats] = {};
    for (int i = 0; i < size; i += kSumLanes) {
      U32 values[kFloats];
      Floats::template read<uint32_t>(reinterpret_cast<const char*>(magnitudes + i), values);
      F32 factors[kFloats];
      keep_factors<Floats>(mask, 1, values, index + i, factors);
      CKPT_UNROLL
      for (int n = 0; n < kFloats; ++n) {
        whole[n] += bit_cast<F32>(values[n]);
        kept[n] += bit_cast<F32>(values[n]) * factors[n];
      }
    }
    masses.whole += total(whole);
    masses.kept += total(kept);
  }
};

}  // namespace CKPT_TARGET
}  // namespace ckpt
