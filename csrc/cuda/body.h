// The GPU kernel, less its one barrier and its atomic. It is host code too, so that tests can run
// it over the same grid with no GPU.
#pragma once

#include "core/basis.h"
#include "core/launch.h"
#include "core/ops.h"

namespace ckpt {

constexpr int kPack = 8;  // elements that a thread moves at a time

template <int Bytes>
struct alignas(Bytes < 16 ? Bytes : 16) Words {
  uint32_t at[Bytes / 4];
};

// One lane, but moving kPack elements in accesses of up to 16 bytes. They must be aligned.
template <class Number>
struct Packed : Scalar<Number> {
  template <class Stored, class V>
  static CKPT_INLINE void read(const char* from, V (&values)[kPack]) {
    using Pack = Words<kPack * sizeof(Stored)>;
    const Pack pack = *reinterpret_cast<const Pack*>(from);
    CKPT_UNROLL
    for (int n = 0; n < kPack; ++n) {
      if constexpr (sizeof(Stored) == 8) {
        values[n] = V(bit_cast<Stored>(uint64_t{pack.at[2 * n + 1]} << 32 | pack.at[2 * n]));
      } else if constexpr (sizeof(Stored) == 4) {
        values[n] = V(bit_cast<Stored>(pack.at[n]));
      } else {
        values[n] = Stored(pack.at[n * sizeof(Stored) / 4] >> n * sizeof(Stored) % 4 * 8);
      }
    }
  }

  template <class Stored, class V>
  static CKPT_INLINE void write(char* to, const V (&values)[kPack]) {
    using Pack = Words<kPack * sizeof(Stored)>;
    Pack pack{};
    CKPT_UNROLL
    for (int n = 0; n < kPack; ++n) {
      if constexpr (sizeof(Stored) == 8) {
        const uint64_t bits = bit_cast<uint64_t>(Stored(values[n]));
        pack.at[2 * n] = uint32_t(bits), pack.at[2 * n + 1] = uint32_t(bits >> 32);
      } else if constexpr (sizeof(Stored) == 4) {
        pack.at[n] = bit_cast<uint32_t>(Stored(values[n]));
      } else {
        pack.at[n * sizeof(Stored) / 4] |= values[n] << n * sizeof(Stored) % 4 * 8;
      }
    }
    *reinterpret_cast<Pack*>(to) = pack;
  }
};

// What thread 0 works out for its block, in shared memory.
struct BlockPlan {
  Mix mix;
  int64_t begin, end;
  int64_t fault_slot;
  bool aligned;
  bool out_of_range;
};

// The doubles of shared memory that a block needs for the spline.
CKPT_INLINE int spline_room(const Launch& launch) {
  return launch.anchors > 0 ? launch.anchors + launch.order + 1 : 0;
}

// Writes the spline's weights at t to `room`, and returns whether t may be used.
CKPT_INLINE bool evaluate_spline(const Launch& launch, double* room) {
  const double* at = reinterpret_cast<const double*>(launch.spline);
  const double* knots = at + launch.anchors;
  const Spline spline{launch.anchors, launch.order, at, knots, knots + spline_room(launch)};
  double t[1] = {launch.t};
  if (launch.t_address != 0) {
    const auto* address = reinterpret_cast<const char*>(launch.t_address);
    load<Scalar<double>>(address, int32_t(launch.t_dtype), 0, t);
    if (launch.t_dtype == kF32) t[0] = from_f32(spline, float(t[0]));
  }
  spline_weights(spline, t[0], room, room + launch.anchors);
  return launch.extrapolate ? t[0] - t[0] == 0 : covers(spline, t[0]);
}

CKPT_INLINE bool is_aligned(const char* tensor, int32_t dtype, int64_t index) {
  return (uintptr_t(tensor) + index * item_size(dtype)) % 16 == 0;
}

CKPT_INLINE void plan_block(const Launch& launch, int64_t block, BlockPlan& plan, double* room) {
  const BlockTask task = reinterpret_cast<const BlockTask*>(launch.tasks)[block];
  const Job& job = reinterpret_cast<const Job*>(launch.jobs)[task.job];
  const Table table{nullptr, 0, nullptr, reinterpret_cast<const double*>(launch.weights),
                    reinterpret_cast<const Mask*>(launch.masks)};
  Mix mix = mix_of(table, job);
  mix.inputs = reinterpret_cast<const Tensor*>(launch.inputs) + job.first_input;
  mix.out = reinterpret_cast<char*>(job.out.offset);
  plan.out_of_range = launch.anchors > 0 && !evaluate_spline(launch, room);
  if (launch.anchors > 0 && job.first_weight == 0) mix.weights = room;
  classify(mix);
  plan.mix = mix;
  plan.fault_slot = plan.out_of_range ? launch.job_count : task.job;
  plan.begin = job.start + int64_t{task.chunk} * kBlockElements;
  const int64_t left = job.start + job.count - plan.begin;
  plan.end = plan.begin + (left < kBlockElements ? left : kBlockElements);
  bool aligned = is_aligned(mix.out, mix.out_dtype, plan.begin);
  for_each_read(mix.op, mix.weights, mix.size, [&](int k) {
    aligned &= is_aligned(mix.inputs[k].data, mix.inputs[k].dtype, plan.begin);
  });
  plan.aligned = aligned;
}

// Adjacent threads take adjacent packs; what is left over goes one element to a thread.
template <class Number, bool Sparse>
CKPT_INLINE Fault mix_share(const BlockPlan& plan, int thread) {
  const Mix& mix = plan.mix;
  const int64_t begin = plan.begin;
  const int count = int(plan.end - begin), packed = plan.aligned ? count / kPack * kPack : 0;
  Fault fault = kNoFault;
  for (int i = thread * kPack; i < packed; i += kBlockThreads * kPack) {
    if (mix_block<Packed<Number>, Sparse, kPack>(mix, begin + i)) continue;
    CKPT_NO_UNROLL
    for (int n = 0; n < kPack; ++n) {
      fault = earlier(fault, mix_element<Number, Sparse>(mix, begin + i + n));
    }
  }
  for (int i = packed + thread; i < count; i += kBlockThreads) {
    fault = earlier(fault, mix_element<Number, Sparse>(mix, begin + i));
  }
  return fault;
}

CKPT_INLINE Fault copy_share(const BlockPlan& plan, int thread) {
  using Pack = Words<16>;
  const Mix& mix = plan.mix;
  const int64_t begin = plan.begin * item_size(mix.out_dtype);
  const int count = int(plan.end - plan.begin) * item_size(mix.out_dtype);
  const int packed = plan.aligned ? count / 16 * 16 : 0;
  const char* from = mix.inputs[mix.lead].data + begin;
  char* to = mix.out + begin;
  const bool compares = mix.op == kEqual && mix.size > 1;
  Fault fault = kNoFault;
  for (int i = thread * 16; i < packed; i += kBlockThreads * 16) {
    if (compares) fault = earlier(fault, first_unequal(mix, begin + i, begin + i + 16));
    *reinterpret_cast<Pack*>(to + i) = *reinterpret_cast<const Pack*>(from + i);
  }
  for (int i = packed + thread; i < count; i += kBlockThreads) {
    if (compares) fault = earlier(fault, first_unequal(mix, begin + i, begin + i + 1));
    to[i] = from[i];
  }
  return fault;
}

// Without `General` there is no fp64 or sparse code, which leaves registers for more threads.
template <bool General>
CKPT_INLINE Fault run_thread(const BlockPlan& plan, int thread) {
  if (plan.out_of_range) return thread == 0 ? 0 : kNoFault;
  if (plan.mix.copies) return copy_share(plan, thread);
  if constexpr (General) {
    if (is_sparse(plan.mix.op)) {
      return plan.mix.wide ? mix_share<double, true>(plan, thread)
                           : mix_share<float, true>(plan, thread);
    }
    if (plan.mix.wide) return mix_share<double, false>(plan, thread);
  }
  return mix_share<float, false>(plan, thread);
}

}  // namespace ckpt
