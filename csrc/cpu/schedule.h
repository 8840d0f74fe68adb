// Cuts a job table into chunks whose inputs fit a core's cache.
#pragma once

#include <vector>

#include "cpu/stores.h"

namespace ckpt {

// Elements [begin, end) of the jobs [first_job, last_job), which form one group. The jobs
// take turns, `step` elements at a time.
struct Chunk {
  int64_t first_job, last_job, begin, end, step;
};

class Schedule {
 public:
  // Checks that every job stays inside its stores. With `whole_jobs`, none is cut.
  Schedule(const Table& table, const Stores& stores, bool whole_jobs = false);

  int64_t size() const { return chunks_; }
  int64_t bytes() const { return bytes_; }
  bool writes_files() const { return writes_files_; }
  Chunk operator[](int64_t chunk) const;
  // The share of all the bytes that comes before a chunk.
  double progress(int64_t chunk) const;

 private:
  struct Group {
    Chunk whole;
    int64_t length;  // of its chunks
    int64_t first_chunk;
    int64_t bytes_before;
    int64_t bytes_per_element;
  };
  const Group& group_of(int64_t chunk) const;

  std::vector<Group> groups_;
  int64_t chunks_ = 0;
  int64_t bytes_ = 0;
  bool writes_files_ = false;
};

}  // namespace ckpt
