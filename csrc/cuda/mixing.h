// The kernels that write tensors. Adjacent threads take adjacent packs of elements.
//
// A multiprocessor of an H100 needs 32 to 48 KB of loads in flight to keep up with its memory. With
// 1,024 threads that is three 16-byte loads each, in 64 registers.
#pragma once

#include "core/basis.h"
#include "core/ops.h"
#include "cuda/block.h"
#include "cuda/packs.h"

namespace ckpt {

constexpr int kLoadsInFlight = 4;

// Bit p is set if a thread's pth pack has a NaN or an overflow, and so was not stored.
using Unfinished = uint32_t;

// For Count inputs of one dtype. Everything but the output's dtype is known to the compiler.
template <Dtype D, int Count>
CKPT_INLINE Unfinished sum_alike(const Share& share, int packs, int thread) {
  using L = Scalar<float>;
  constexpr int kElements = 16 / item_size(D), kTogether = Count < 3 ? kLoadsInFlight / Count : 1;
  const Mix mix = share.job.mix;
  const char* inputs[Count];
  float weights[Count];
  CKPT_UNROLL
  for (int k = 0; k < Count; ++k) {
    const Term term = share.job.terms[k];
    inputs[k] = term.data + share.begin * item_size(D), weights[k] = term.weight;
  }
  char* const out = mix.out + share.begin * item_size(mix.out_dtype);
  Unfinished unfinished = 0;
  CKPT_NO_UNROLL
  for (int first = thread; first < packs; first += kTogether * kBlockThreads) {
    uint32_t words[kTogether][Count][4];
    CKPT_UNROLL
    for (int p = 0; p < kTogether; ++p) {
      // Past the end it loads the first pack again, since a branch would split the loads.
      const unsigned pack = first + p * kBlockThreads < packs ? first + p * kBlockThreads : first;
      CKPT_UNROLL
      for (int k = 0; k < Count; ++k) fetch<16>(inputs[k] + 16 * pack, words[p][k]);
    }
    float results[kTogether][kElements];
    CKPT_UNROLL
    for (int p = 0; p < kTogether; ++p) {
      // A pair at a time, so that only the loaded words and the results stay in registers.
      CKPT_UNROLL
      for (int n = 0; n < kElements; n += 2) {
        Sum<Form::kWeighted, L, 2> sum;
        float pair[2];
        CKPT_UNROLL
        for (int k = 0; k < Count; ++k) {
          decode<D>(words[p][k], n, pair);
          k == 0 ? sum.start(mix, 0, weights[k], pair) : sum.add(mix, k, 0, weights[k], pair);
        }
        sum.finish(mix, 0, pair);
        results[p][n] = pair[0], results[p][n + 1] = pair[1];
      }
      const unsigned pack = first + p * kBlockThreads;
      if (!all_in_range<L>(results[p], mix.out_dtype)) {
        unfinished |= Unfinished{int(pack) < packs} << pack / kBlockThreads;
      } else if (int(pack) < packs) {
        store_pack(out, mix.out_dtype, pack * kElements, results[p]);
      }
    }
  }
  return unfinished;
}

// For any number of inputs of any dtypes, which it loads `Batch` at a time.
template <class Number, Form F, int Elements, int Batch>
CKPT_INLINE Unfinished sum_in_batches(const Share& share, int packs, int thread) {
  using L = Scalar<Number>;
  const Mix mix = share.job.mix;
  const Term* const terms = share.job.terms;
  const int count = share.job.term_count;
  Unfinished unfinished = 0;
  CKPT_NO_UNROLL
  for (int pack = thread; pack < packs; pack += kBlockThreads) {
    const int64_t index = share.begin + pack * Elements;
    Sum<F, L, Elements> sum{};
    Number values[Elements];
    CKPT_NO_UNROLL
    for (int first = 0; first < count; first += Batch) {
      Term batch[Batch];
      Pack<Number, Elements> loaded[Batch];
      CKPT_UNROLL
      for (int b = 0; b < Batch; ++b) batch[b] = terms[first + b < count ? first + b : first];
      CKPT_UNROLL
      for (int b = 0; b < Batch; ++b) {
        if (first + b < count) loaded[b].load(batch[b], index);
      }
      CKPT_UNROLL
      for (int b = 0; b < Batch; ++b) {
        if (first + b >= count) break;
        const int k = batch[b].input;
        const Number weight = sizeof(Number) == 8 ? Number(mix.weights[k]) : batch[b].weight;
        loaded[b].read(batch[b], values);
        first + b == 0 ? sum.start(mix, index, weight, values)
                       : sum.add(mix, k, index, weight, values);
      }
    }
    sum.finish(mix, index, values);
    if (all_in_range<L>(values, mix.out_dtype)) {
      store_pack(mix.out, mix.out_dtype, index, values);
    } else {
      unfinished |= Unfinished{1} << pack / kBlockThreads;
    }
  }
  return unfinished;
}

// How many whole packs the fast paths can take.
CKPT_INLINE int packs_in(const Share& share, int elements) {
  const GpuJob& job = share.job;
  return job.aligned && job.term_count > 0 && job.mix.role != kVariance ? share.count / elements
                                                                        : 0;
}

// One element at a time: a thread's unfinished packs, and its part of what follows the last pack.
template <class Number, Form F>
CKPT_INLINE Fault finish_share(const Share& share, int packs, int elements, Unfinished unfinished,
                               int thread) {
  static_assert(kBlockElements / 4 / kBlockThreads <= 8 * sizeof(Unfinished));
  Fault fault = kNoFault;
  // One loop serves both, to keep this rare code small. The rest comes when no pack is left.
  bool rest = false;
  CKPT_NO_UNROLL
  for (int pack = thread; !rest; pack += kBlockThreads, unfinished >>= 1) {
    rest = unfinished == 0;
    if (!rest && !(unfinished & 1)) continue;
    const int first = rest ? packs * elements + thread : pack * elements;
    const int end = rest ? share.count : first + elements;
    CKPT_NO_UNROLL
    for (int i = first; i < end; i += rest ? kBlockThreads : 1) {
      fault = earlier(fault, mix_element<Number, F>(share.job.mix, share.begin + i));
    }
  }
  return fault;
}

CKPT_INLINE void copy_share(const Share& share, int thread) {
  const Mix& mix = share.job.mix;
  const int size = item_size(mix.out_dtype), bytes = share.count * size;
  const int packs = share.job.aligned ? bytes / 16 : 0;
  const char* const from = mix.inputs[mix.lead].data + share.begin * size;
  char* const to = mix.out + share.begin * size;
  CKPT_NO_UNROLL
  for (int first = thread; first < packs; first += kLoadsInFlight * kBlockThreads) {
    uint32_t words[kLoadsInFlight][4];
    CKPT_UNROLL
    for (int p = 0; p < kLoadsInFlight; ++p) {
      const int pack = first + p * kBlockThreads;
      fetch<16>(from + 16 * (pack < packs ? pack : first), words[p]);
    }
    CKPT_UNROLL
    for (int p = 0; p < kLoadsInFlight; ++p) {
      const int pack = first + p * kBlockThreads;
      if (pack < packs) put<16>(to + 16 * pack, words[p]);
    }
  }
  CKPT_NO_UNROLL
  for (int i = 16 * packs + thread; i < bytes; i += kBlockThreads) to[i] = from[i];
}

// What the kernels have in common. `Self::mix` gives a thread's first fault.
template <class Self>
struct Mixing {
  static constexpr int kResidentBlocks = 4;  // on a multiprocessor, which sets the registers
  struct Shared {};

  static CKPT_INLINE void run(const Launch& launch, int64_t block, Shared&) {
    const Share share = share_of(launch, block, kBlockElements);
    if (share.job.skipped) return;
    each_thread([&](int thread) {
      const Fault fault = Self::mix(share, thread);
      if (fault != kNoFault) atomic_min(at_address<Fault>(launch.faults)[share.number], fault);
    });
  }
};

// A sum of one input is a copy, as it is when t is on an anchor.
template <class Self>
struct Summing : Mixing<Summing<Self>> {
  static CKPT_INLINE Fault mix(const Share& share, int thread) {
    if (!share.job.mix.copies) return Self::sum(share, thread);
    copy_share(share, thread);
    return kNoFault;
  }
};

struct CopyBytes : Mixing<CopyBytes> {
  static CKPT_INLINE Fault mix(const Share& share, int thread) {
    // A thread compares the bytes that it will write, since the output may be one of the inputs.
    Fault fault = kNoFault;
    if (share.job.mix.op == kEqual && share.job.term_count > 1) {
      const int packed = share.job.aligned ? share.count / 16 * 16 : 0;
      const auto compare = [&](int first, int end, int size) {
        for (int i = first + thread * size; i < end; i += kBlockThreads * size) {
          fault =
              earlier(fault, first_unequal(share.job.mix, share.begin + i, share.begin + i + size));
        }
      };
      compare(0, packed, 16);
      compare(packed, share.count, 1);
    }
    copy_share(share, thread);
    return fault;
  }
};

template <Dtype D>
struct SumAlike : Summing<SumAlike<D>> {
  static constexpr int kResidentBlocks = item_size(D) == 1 ? 3 : 4;  // fp8 has twice the results
  static CKPT_INLINE Fault sum(const Share& share, int thread) {
    constexpr int kElements = 16 / item_size(D);
    const int packs = packs_in(share, kElements);
    const Unfinished unfinished = by_count<kFewInputs>(share, packs, thread);
    return finish_share<float, Form::kWeighted>(share, packs, kElements, unfinished, thread);
  }

  template <int Count>
  static CKPT_INLINE Unfinished by_count(const Share& share, int packs, int thread) {
    if (share.job.term_count == Count) return sum_alike<D, Count>(share, packs, thread);
    if constexpr (Count > 1) {
      return by_count<Count - 1>(share, packs, thread);
    } else {
      return 0;
    }
  }
};

template <class Number, Form F, int Elements, int Batch>
CKPT_INLINE Fault sum_of_any(const Share& share, int thread) {
  const int packs = packs_in(share, Elements);
  const auto unfinished = sum_in_batches<Number, F, Elements, Batch>(share, packs, thread);
  return finish_share<Number, F>(share, packs, Elements, unfinished, thread);
}

struct SumAny : Summing<SumAny> {
  static constexpr int kResidentBlocks = 2;
  static CKPT_INLINE Fault sum(const Share& share, int thread) {
    return sum_of_any<float, Form::kWeighted, 8, 6>(share, thread);
  }
};

// Seven running values for each element leave room for short packs only.
struct SumSparse : Summing<SumSparse> {
  static constexpr int kResidentBlocks = 2;
  static CKPT_INLINE Fault sum(const Share& share, int thread) {
    return sum_of_any<float, Form::kThinned, 4, 5>(share, thread);
  }
};

// The other forms that have masks.
struct SumMasked : Summing<SumMasked> {
  static constexpr int kResidentBlocks = 2;
  static CKPT_INLINE Fault sum(const Share& share, int thread) {
    return with_form<Form::kThinnedByRow>(share.job.mix.form, [&](auto tag) {
      return sum_of_any<float, decltype(tag)::kForm, 4, 2>(share, thread);
    });
  }
};

struct SumWide : Summing<SumWide> {
  static constexpr int kResidentBlocks = 2;
  static CKPT_INLINE Fault sum(const Share& share, int thread) {
    if (share.job.mix.form != Form::kWeighted) {
      return with_form<Form::kThinned>(share.job.mix.form, [&](auto tag) {
        return finish_share<double, decltype(tag)::kForm>(share, 0, 0, 0, thread);
      });
    }
    // On a curve, t may be where no fp64 anchor has any weight.
    if (!share.job.mix.wide) return finish_share<float, Form::kWeighted>(share, 0, 0, 0, thread);
    return sum_of_any<double, Form::kWeighted, 4, 3>(share, thread);
  }
};

// Runs ahead of a slider's sums, with a thread for each job: finds the weights at t, and plans.
struct FollowCurve {
  static constexpr int kResidentBlocks = 1;
  static constexpr int kMaxCopied = 1024;
  struct Shared {
    double spline[kMaxCopied], weights[kMaxInputs], scratch[kMaxInputs];
    bool in_range;
  };

  static CKPT_INLINE void run(const Launch& launch, int64_t block, Shared& shared) {
    // Copied by all at once, or one thread would wait for each number in turn.
    const double* numbers = at_address<const double>(launch.spline);
    if (const int size = spline_size(launch.anchors, launch.order); size <= kMaxCopied) {
      each_thread([&](int thread) {
        for (int i = thread; i < size; i += kBlockThreads) shared.spline[i] = numbers[i];
      });
      numbers = shared.spline;
    }
    then_each_thread([&](int thread) {
      if (thread == 0) shared.in_range = evaluate(launch, numbers, shared);
    });
    then_each_thread([&](int thread) {
      double* const weights = at_address<double>(launch.weights);
      if (block == 0) {
        for (int k = thread; k < launch.anchors; k += kBlockThreads) weights[k] = shared.weights[k];
        if (thread == 0 && !shared.in_range) at_address<Fault>(launch.faults)[launch.job_count] = 0;
      }
      const int64_t number = block * kBlockThreads + thread;
      if (number >= launch.job_count) return;
      GpuJob job = at_address<GpuJob>(launch.jobs)[number];
      job.skipped = !shared.in_range;
      if (job.on_curve && shared.in_range) {
        job.mix.weights = shared.weights;
        plan(job);
        if (job.mix.weights == shared.weights) job.mix.weights = weights;
      }
      at_address<GpuJob>(launch.jobs)[number] = job;
    });
  }

  // Writes the weights at t, and returns whether t may be used.
  static CKPT_INLINE bool evaluate(const Launch& launch, const double* at, Shared& shared) {
    const double* knots = at + launch.anchors;
    const Spline spline{launch.anchors, launch.order, at, knots,
                        knots + launch.anchors + launch.order + 1};
    double t[1] = {launch.t};
    if (launch.t_address != 0) {
      load<Scalar<double>>(at_address<const char>(launch.t_address), int32_t(launch.t_dtype), 0, t);
      if (launch.t_dtype == kF32) t[0] = from_f32(spline, float(t[0]));
    }
    spline_weights(spline, t[0], shared.weights, shared.scratch);
    return launch.extrapolate ? t[0] - t[0] == 0 : covers(spline, t[0]);
  }
};

}  // namespace ckpt
