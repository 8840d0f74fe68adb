// Passes that measure inputs and write no tensor.
//
// Those that sum take each job as one chunk, so the caller's fixed blocks decide the rounding. The
// delta of a job is its input 1 minus its input 0.
#pragma once

#include "cpu/isa.h"
#include "cpu/parallel.h"

namespace ckpt {

struct Histograms {
  Bin* bins;       // [slots][width]
  int64_t* above;  // [slots], the magnitudes past each range
  int64_t slots, width;
};

struct Survey {
  const Table& table;
  Stores& stores;
  const Kernels& kernels;
  const Crew& crew;

  // Each job's matrix of dot products; with `relative`, of input 0 and the others' deltas from it.
  void gram(bool relative, double* results) const;
  void summarize(Summary* results) const;
  // The L1 norm of each job's delta, whole and as its mask leaves it.
  void weigh(Masses* results) const;
  // Adds to the histograms; there is a range for each job.
  void count(const Range* ranges, const Histograms& histograms) const;
  // Takes each job's cut with `index` = n, and moves that past the nth element of its magnitude.
  void locate(Cut* cuts) const;

 private:
  // With `rounds_pairs`, the visitor itself does the casts of a job that has two inputs.
  template <class MakeVisitor>
  void visit(bool whole_jobs, MakeVisitor make_visitor, bool rounds_pairs = false) const;
  template <class Visit>
  void for_each_tile(const Mix& mix, int64_t begin, int64_t end, Visit visit) const;
};

}  // namespace ckpt
