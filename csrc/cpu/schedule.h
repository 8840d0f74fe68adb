// Cuts a job table into chunks whose inputs fit a core's cache.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/stores.h"

namespace ckpt {

// Elements [begin, end) of the jobs [first_job, last_job), which form one group. The jobs
// take turns, `step` elements at a time.
struct Chunk {
  int64_t first_job, last_job, begin, end, step;
};

// Threads take a turn at a time: one chunk, or several small groups, so that tiny tensors do not
// have them queue for the counter.
class Schedule {
 public:
  // Checks that every job stays inside its stores. With `whole_jobs`, none is cut.
  Schedule(const Table& table, const Stores& stores, bool whole_jobs = false);

  int64_t turns() const { return turns_; }
  int64_t bytes() const { return bytes_; }
  bool writes_files() const { return writes_files_; }
  // The share of all the bytes that comes before a turn.
  double progress(int64_t turn) const;

  // Calls work(chunk) for each chunk of a turn, for as long as that returns true.
  template <class Work>
  bool take(int64_t turn, Work& work) const {
    const Group* const end = groups_.data() + groups_.size();
    for (const Group* group = first_group(turn); group < end && group->first_turn <= turn;
         ++group) {
      Chunk chunk = group->whole;
      chunk.begin += (turn - group->first_turn) * group->length;
      chunk.end = std::min(chunk.end, chunk.begin + group->length);
      if (!work(chunk)) return false;
    }
    return true;
  }

 private:
  struct Group {
    Chunk whole;
    int64_t length;  // of its chunks
    int64_t first_turn, last_turn;
    int64_t bytes_before;
    int64_t bytes_per_element;
  };
  const Group* first_group(int64_t turn) const;

  std::vector<Group> groups_;
  int64_t turns_ = 0;
  int64_t bytes_ = 0;
  bool writes_files_ = false;
};

}  // namespace ckpt
