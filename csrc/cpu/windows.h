// Cuts a job table into windows whose staged data fits a buffer.
//
// A store is staged when a back end cannot address it: a file or host tensor for a GPU; a strided,
// computed or device tensor for the CPU. Each window says what to load into an input buffer, gives
// jobs that use that buffer instead, and says what to save from an output buffer afterwards.
#pragma once

#include <vector>

#include "core/mix.h"

namespace ckpt {

// Some bytes of a store, and their place in a buffer.
struct Transfer {
  int64_t store, offset, size, buffer_offset;
};

struct Transfers {
  std::vector<Transfer> list;
  int64_t bytes = 0;  // of the buffer
};

// The input and output buffers are the two stores after the table's own.
struct Window {
  std::vector<Job> jobs;
  std::vector<Operand> inputs;
  std::vector<double> weights;
  std::vector<Mask> masks;
  std::vector<int64_t> origins;  // the table's job for each job
  Transfers loads, saves;
  double done = 0;  // the share of all the work that this window completes

  Table table() const {
    return {jobs.data(), int64_t(jobs.size()), inputs.data(), weights.data(),
            masks.empty() ? nullptr : masks.data()};
  }
};

class Windows {
 public:
  // For each store, whether reading it is staged, and whether writing it is. Jobs are cut at
  // multiples of `granule` elements, so the pieces of an aligned tensor are aligned.
  Windows(const Table& table, std::vector<bool> loaded, std::vector<bool> saved, int64_t granule);

  // The next window, which stages `budget` bytes at most, or else one granule. It has no jobs once
  // the table is done.
  Window next(int64_t budget);

 private:
  void open_group();
  void add_piece(Window& window, int64_t count);
  bool is_loaded(const Operand& input) const { return input.store >= 0 && loaded_.at(input.store); }
  bool is_saved(const Operand& out) const { return out.store >= 0 && saved_.at(out.store); }

  const Table table_;
  const std::vector<bool> loaded_, saved_;
  const int64_t granule_;
  int64_t total_ = 0, done_ = 0;  // elements

  // The group in hand: its jobs, the elements already in windows, and each staged input once.
  int64_t first_ = 0, last_ = 0, skipped_ = 0;
  std::vector<Operand> distinct_;
  int64_t bytes_per_element_ = 0, transfers_ = 0;
};

}  // namespace ckpt
