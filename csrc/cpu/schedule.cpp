#include "cpu/schedule.h"

#include <algorithm>
#include <utility>

namespace ckpt {
namespace {

constexpr int64_t kChunkBytes = 512 << 10;
constexpr int64_t kMinChunk = 2048;
// Disks want larger pieces than caches do.
constexpr int64_t kWriteBytes = 1 << 20, kWriteBufferBytes = 8 << 20;

// The bytes that one element of a group brings into the cache: each input once, and one output.
int64_t bytes_per_element(const Table& table, int64_t first_job, int64_t last_job,
                          std::vector<Operand>& inputs) {
  inputs.clear();
  for (const Job* job = table.jobs + first_job; job < table.jobs + last_job; ++job) {
    for (int k = 0; k < job->inputs; ++k) {
      if (table.weights[job->first_weight + k] == 0) continue;
      inputs.push_back(table.inputs[job->first_input + k]);
    }
  }
  const auto place = [](const Operand& operand) {
    return std::pair(operand.store, operand.offset);
  };
  if (last_job - first_job > 1) {
    std::sort(inputs.begin(), inputs.end(), [&](auto& a, auto& b) { return place(a) < place(b); });
  }
  int64_t bytes = item_size(table.jobs[first_job].out.dtype);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (i == 0 || place(inputs[i]) != place(inputs[i - 1])) bytes += item_size(inputs[i].dtype);
  }
  return bytes;
}

}  // namespace

Schedule::Schedule(const Table& table, const Stores& stores, bool whole_jobs) {
  std::vector<Operand> inputs;
  for (int64_t first = 0, last; first < table.size; first = last) {
    const Job& head = table.jobs[first];
    for (last = first; last < table.size; ++last) {
      if (!advance_together(head, table.jobs[last])) break;
      check_job(table.jobs[last], table, stores);
    }
    if (head.count == 0) continue;
    const int64_t width = bytes_per_element(table, first, last, inputs);
    int64_t step = kMinChunk;
    while (2 * step * width <= kChunkBytes * 3 / 2) step *= 2;
    if (whole_jobs) step = head.count;
    int64_t length = step;
    if (stores.is_file(head.out)) {
      writes_files_ = true;
      const int64_t bytes = std::min(kWriteBytes, kWriteBufferBytes / (last - first));
      while (2 * length * item_size(head.out.dtype) <= bytes) length *= 2;
    }
    const int64_t cost = width * (last - first);
    const Chunk whole{first, last, head.start, head.start + head.count, step};
    groups_.push_back({whole, length, chunks_, bytes_, cost});
    chunks_ += (head.count + length - 1) / length;
    bytes_ += head.count * cost;
  }
}

const Schedule::Group& Schedule::group_of(int64_t chunk) const {
  const auto before = [](int64_t index, const Group& group) { return index < group.first_chunk; };
  return std::upper_bound(groups_.begin(), groups_.end(), chunk, before)[-1];
}

Chunk Schedule::operator[](int64_t index) const {
  const Group& group = group_of(index);
  Chunk chunk = group.whole;
  chunk.begin += (index - group.first_chunk) * group.length;
  chunk.end = std::min(chunk.end, chunk.begin + group.length);
  return chunk;
}

double Schedule::progress(int64_t chunk) const {
  const Group& group = group_of(chunk);
  const int64_t within = (chunk - group.first_chunk) * group.length * group.bytes_per_element;
  return double(group.bytes_before + within) / double(bytes_);
}

}  // namespace ckpt
