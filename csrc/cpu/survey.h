// Passes that measure inputs and write no tensor.
//
// Each job is one chunk, so the caller's fixed blocks decide the rounding. core/scores.h says what
// a job's scores are; those of a job with one input are the bits that it holds.
#pragma once

#include "cpu/isa.h"
#include "cpu/parallel.h"

namespace ckpt {

struct Histograms {
  Bin* bins;       // [slots][width]
  int64_t* above;  // [slots], the magnitudes past each range
  int64_t slots, width;
};

// Where one job's scores in a range were put, and how many were above it.
struct Collected {
  int64_t first;  // or -1, if they did not fit
  int64_t count, above;
};

struct Pool {
  uint32_t* scores;
  int64_t size;
  int64_t* used;
};

struct Survey {
  const Table& table;
  Stores& stores;
  const Kernels& kernels;
  const Crew& crew;

  // Each job's matrix of dot products; with `relative`, of input 0 and the others' deltas from it.
  void gram(bool relative, double* results) const;
  void summarize(Summary* results) const;
  // The masses of each input of each job.
  void weigh(Masses* results) const;
  // Adds to the histograms; there is a range for each job.
  void count(const Range* ranges, const Histograms& histograms) const;
  // Copies the scores in each job's range, so that later passes need read only those.
  void collect(const Range* ranges, const Pool& pool, Collected* results) const;
  // Takes each job's cut with `index` = n, and moves that past the nth element of its magnitude.
  void locate(Cut* cuts) const;

  // For jobs of whole rows, which follow one another in one tensor:
  // each row's matrix;
  void gram_by_row(int64_t length, bool relative, double* results) const;
  // each job's [inputs][inputs][length] sums down its columns, up to the diagonal;
  void gram_by_column(int64_t length, bool relative, double* results) const;
  // and each row's softmaxes.
  void softmaxes(int64_t length, Softmaxes* results) const;

 private:
  // With `rounds`, the visitor itself does its inputs' casts, in whole blocks of vectors.
  template <class Visit>
  void visit(bool rounds, Visit visitor) const;
};

}  // namespace ckpt
