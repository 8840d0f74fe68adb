// The kernels behind the statistics: the passes of cpu/survey.h, with the same bits in the results.
#pragma once

#include "core/scores.h"
#include "cuda/block.h"
#include "cuda/packs.h"

namespace ckpt {

template <class Lane>
CKPT_INLINE double total_of(const Lane* lanes) {
  double sum = 0;
  for (int lane = 0; lane < kSumLanes; ++lane) sum += lanes[lane];
  return sum;
}

CKPT_INLINE double element_of(const Mix& mix, int k, int64_t index) {
  double value[1];
  load_input<Scalar<double>>(mix, k, index, value);
  return value[0];
}

// A warp for each pair of each job's inputs, and a thread for each lane of its sum. The warps of a
// job are adjacent, and share their reads in the caches.
struct Gram {
  static constexpr int kResidentBlocks = 3;
  static constexpr int kRows = 8;  // of lanes, loaded at a time
  struct Shared {
    double lanes[kBlockThreads];
  };

  struct Pair {
    int64_t job;
    int a, b;
  };

  static CKPT_INLINE Pair pair_of(const Launch& launch, int64_t block, int thread) {
    const int64_t number = block * kBlockWarps + thread / kSumLanes,
                  pairs = pair_count(launch.width);
    Pair pair{number / pairs, 0, int(number % pairs)};
    while (pair.b > pair.a) pair.b -= ++pair.a;
    return pair;
  }

  // One lane's elements in kRows rows, of any dtype but fp64.
  struct Column {
    uint32_t stored[kRows];

    CKPT_INLINE void load(const Tensor& tensor, int64_t index) {
      with_dtype<float>(tensor.dtype, [&](auto tag) {
        constexpr int kSize = item_size(decltype(tag)::kDtype);
        CKPT_UNROLL
        for (int row = 0; row < kRows; ++row) {
          fetch<kSize>(tensor.data + (index + row * kSumLanes) * kSize, stored + row);
        }
      });
    }

    CKPT_INLINE void read(const Tensor& tensor, float (&values)[kRows]) const {
      with_dtype<float>(tensor.dtype, [&](auto tag) {
        CKPT_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const uint32_t words[2] = {stored[row], 0};
          float pair[2];
          decode<decltype(tag)::kDtype>(words, 0, pair);
          values[row] = pair[0];
        }
      });
    }
  };

  static CKPT_INLINE double lane_sum(const GpuJob& job, Pair pair, bool relative, int lane) {
    const Mix mix = job.mix;
    const bool from_a = relative && pair.a > 0, from_b = relative && pair.b > 0;
    double sum = 0;
    const auto add = [&](double a, double b, double base) {
      sum = Scalar<double>::fma(from_a ? a - base : a, from_b ? b - base : b, sum);
    };
    const int count = int(job.count);
    const int rows = job.aligned && !mix.wide ? count / (kRows * kSumLanes) * kRows : 0;
    const Tensor tensors[3] = {mix.inputs[pair.a], mix.inputs[pair.b], mix.inputs[0]};
    CKPT_NO_UNROLL
    for (int first = 0; first < rows; first += kRows) {
      Column columns[3];
      float values[3][kRows] = {};
      CKPT_UNROLL
      for (int c = 0; c < 3; ++c) {
        if (c < 2 || from_a) columns[c].load(tensors[c], job.start + first * kSumLanes + lane);
      }
      CKPT_UNROLL
      for (int c = 0; c < 3; ++c) {
        if (c < 2 || from_a) columns[c].read(tensors[c], values[c]);
      }
      CKPT_UNROLL
      for (int row = 0; row < kRows; ++row) add(values[0][row], values[1][row], values[2][row]);
    }
    CKPT_NO_UNROLL
    for (int64_t i = job.start + rows * kSumLanes + lane; i < job.start + count; i += kSumLanes) {
      add(element_of(mix, pair.a, i), element_of(mix, pair.b, i), element_of(mix, 0, i));
    }
    return sum;
  }

  static CKPT_INLINE void run(const Launch& launch, int64_t block, Shared& shared) {
    each_thread([&](int thread) {
      const Pair pair = pair_of(launch, block, thread);
      if (pair.job >= launch.job_count) return;
      const GpuJob& job = at_address<const GpuJob>(launch.jobs)[pair.job];
      shared.lanes[thread] = lane_sum(job, pair, launch.relative, thread % kSumLanes);
    });
    then_each_thread([&](int thread) {
      const Pair pair = pair_of(launch, block, thread);
      if (pair.job >= launch.job_count || thread % kSumLanes != 0) return;
      const int size = launch.width;
      double* const matrix = at_address<double>(launch.results) + pair.job * size * size;
      matrix[pair.a * size + pair.b] = matrix[pair.b * size + pair.a] =
          total_of(shared.lanes + thread);
    });
  }
};

constexpr int kDeltaPack = 8;
using Magnitudes = int32_t[kDeltaPack];

// The job's scores or, for k > 0, the magnitudes of that input's delta; zero past the first
// `count`.
CKPT_INLINE void load_one_by_one(const Mix& mix, int k, int64_t index, int count,
                                 Magnitudes& magnitudes) {
  // An fp64 difference of fp32 numbers rounds to their fp32 difference.
  using L = Scalar<double>;
  CKPT_NO_UNROLL
  for (int n = 0; n < kDeltaPack; ++n) {
    int32_t one[1] = {};
    if (n < count)
      k > 0 ? load_magnitudes<L>(mix, k, index + n, one) : load_scores<L>(mix, index + n, one);
    // Shifted in, since an index that is not a constant would put them all in memory.
    CKPT_UNROLL
    for (int m = 0; m < kDeltaPack; ++m)
      magnitudes[m] = m + 1 < kDeltaPack ? magnitudes[m + 1] : one[0];
  }
}

// For the packs of a share that start every `step` elements, from `first` up to `end`, calls
// visit(start, magnitudes, count), with what load_one_by_one gives for k.
template <class Visit>
CKPT_INLINE void for_each_pack(const Share& share, int k, int first, int end, int step,
                               Visit visit) {
  constexpr int kTogether = 2;
  const Mix& mix = share.job.mix;
  const Term terms[2] = {share.job.terms[0], share.job.terms[k > 0 ? k : 1]};
  if (end > share.count) end = share.count;
  const bool of_delta = k > 0 || mix.form == Form::kWeighted || mix.form == Form::kThinned;
  const int packed = of_delta && share.job.aligned && !mix.wide ? end : 0;
  Magnitudes magnitudes = {};
  CKPT_NO_UNROLL
  for (; first + (kTogether - 1) * step + kDeltaPack <= packed; first += kTogether * step) {
    Pack<float, kDeltaPack> loaded[kTogether][2];
    CKPT_UNROLL
    for (int p = 0; p < kTogether; ++p) {
      loaded[p][0].load(terms[0], share.begin + first + p * step);
      loaded[p][1].load(terms[1], share.begin + first + p * step);
    }
    CKPT_UNROLL
    for (int p = 0; p < kTogether; ++p) {
      float base[kDeltaPack], values[kDeltaPack];
      loaded[p][0].read(terms[0], base);
      loaded[p][1].read(terms[1], values);
      CKPT_UNROLL
      for (int n = 0; n < kDeltaPack; ++n) {
        magnitudes[n] = magnitude_of<Scalar<float>>(values[n] - base[n]);
      }
      visit(first + p * step, magnitudes, kDeltaPack);
    }
  }
  CKPT_NO_UNROLL
  for (; first < end; first += step) {
    const int count = end - first < kDeltaPack ? end - first : kDeltaPack;
    load_one_by_one(mix, k, share.begin + first, count, magnitudes);
    visit(first, magnitudes, count);
  }
}

// A block for each job, and a thread for each pack of lanes of each tile.
template <bool Plain>
struct Weigh {
  static constexpr int kResidentBlocks = Plain ? 2 : 1;
  static constexpr int kTiles = kStatisticsBlock / kMassTile;
  static_assert(kTiles * kSumLanes == kBlockThreads * kDeltaPack);
  struct Shared {
    float lanes[2][kTiles * kSumLanes];
    double tiles[2][kTiles];
  };

  static CKPT_INLINE void run(const Launch& launch, int64_t block, Shared& shared) {
    const Share share = share_of(launch, block, kStatisticsBlock);
    CKPT_NO_UNROLL
    for (int k = 1; k < share.job.mix.size; ++k) weigh(launch, share, k, shared);
  }

  static CKPT_INLINE void weigh(const Launch& launch, const Share& share, int k, Shared& shared) {
    each_thread([&](int thread) {
      const Mix mix = share.job.mix;
      const int lane = thread * kDeltaPack, tile = lane / kSumLanes * kMassTile;
      float whole[kDeltaPack] = {}, kept[kDeltaPack] = {};
      const auto add = [&](int start, const Magnitudes& magnitudes, int count) {
        Magnitudes scores = {};
        if (!Plain && is_joint(mix)) load_one_by_one(mix, 0, share.begin + start, count, scores);
        add_masses<Scalar<double>, Plain>(mix, k, magnitudes, scores, share.begin + start, count,
                                          whole, kept);
      };
      for_each_pack(share, k, tile + lane % kSumLanes, tile + kMassTile, kSumLanes, add);
      CKPT_UNROLL
      for (int n = 0; n < kDeltaPack; ++n) {
        shared.lanes[0][lane + n] = whole[n], shared.lanes[1][lane + n] = kept[n];
      }
    });
    then_each_thread([&](int thread) {
      const int which = thread / kTiles, tile = thread % kTiles;
      if (which < 2) shared.tiles[which][tile] = total_of(shared.lanes[which] + tile * kSumLanes);
    });
    then_each_thread([&](int thread) {
      if (thread != 0) return;
      Masses masses{};
      for (int tile = 0; tile < kTiles; ++tile) {
        masses.whole += shared.tiles[0][tile], masses.kept += shared.tiles[1][tile];
      }
      at_address<Masses>(launch.results)[int64_t{share.number} * share.job.mix.size + k] = masses;
    });
  }
};

// Each block counts its share into a histogram of its own, and adds that to the job's.
struct Count {
  static constexpr int kResidentBlocks = 2;
  struct Shared {
    uint32_t counts[kMaxBins], bits[kMaxBins], above;
  };

  static CKPT_INLINE void run(const Launch& launch, int64_t block, Shared& shared) {
    const Share share = share_of(launch, block, kStatisticsBlock);
    const Range range = at_address<const Range>(launch.ranges)[share.number];
    each_thread([&](int thread) {
      for (int i = thread; i < launch.width; i += kBlockThreads)
        shared.counts[i] = shared.bits[i] = 0;
      if (thread == 0) shared.above = 0;
    });
    then_each_thread([&](int thread) {
      const uint32_t low = uint32_t(range.low), high = uint32_t(range.high);
      uint32_t above = 0;
      const auto add = [&](int, const Magnitudes& magnitudes, int count) {
        CKPT_UNROLL
        for (int n = 0; n < kDeltaPack; ++n) {
          const uint32_t offset = uint32_t(magnitudes[n]) - low;
          above += uint32_t(magnitudes[n]) > high;
          if (n >= count || offset > high - low) continue;
          atomic_add(shared.counts[offset >> range.shift], 1u);
          atomic_or(shared.bits[offset >> range.shift], offset);
        }
      };
      for_each_pack(share, 0, thread * kDeltaPack, share.count, kBlockThreads * kDeltaPack, add);
      atomic_add(shared.above, above);
    });
    then_each_thread([&](int thread) {
      Bin* const bins = at_address<Bin>(launch.results) + range.slot * launch.width;
      for (int i = thread; i < launch.width; i += kBlockThreads) {
        if (shared.counts[i] == 0) continue;
        atomic_add(bins[i].count, int64_t{shared.counts[i]});
        atomic_or(bins[i].bits, int64_t{shared.bits[i]});
      }
      if (thread == 0)
        atomic_add(at_address<int64_t>(launch.above)[range.slot], int64_t{shared.above});
    });
  }
};

// A block for each job, and a thread for each stretch of it. The thread whose stretch holds the
// wanted element goes through that stretch again.
struct Locate {
  static constexpr int kResidentBlocks = 2;
  static constexpr int kStretch = kStatisticsBlock / kBlockThreads;
  struct Shared {
    int32_t ties[kBlockThreads];
    Cut wanted;
  };

  static CKPT_INLINE void run(const Launch& launch, int64_t block, Shared& shared) {
    const Share share = share_of(launch, block, kStatisticsBlock);
    Cut& cut = at_address<Cut>(launch.results)[share.number];
    // Counts the ties in a thread's stretch, and moves the cut past the nth of them.
    const auto scan = [&](int thread, int64_t nth) {
      int32_t ties = 0;
      const auto visit = [&](int start, const Magnitudes& magnitudes, int count) {
        CKPT_UNROLL
        for (int n = 0; n < kDeltaPack; ++n) {
          const bool tied = n < count && magnitudes[n] == shared.wanted.magnitude;
          if (tied && ++ties == nth) cut.index = share.begin + start + n + 1;
        }
      };
      for_each_pack(share, 0, thread * kStretch, (thread + 1) * kStretch, kDeltaPack, visit);
      return ties;
    };
    each_thread([&](int thread) {
      if (thread == 0) shared.wanted = cut;
    });
    then_each_thread([&](int thread) { shared.ties[thread] = scan(thread, 0); });
    then_each_thread([&](int thread) {
      int64_t nth = shared.wanted.index;
      for (int earlier = 0; earlier < thread; ++earlier) nth -= shared.ties[earlier];
      if (nth > 0 && nth <= shared.ties[thread]) scan(thread, nth);
    });
  }
};

}  // namespace ckpt
