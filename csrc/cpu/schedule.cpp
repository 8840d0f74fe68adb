#include "cpu/schedule.h"

#include <algorithm>
#include <utility>

#include "cpu/isa.h"

namespace ckpt {
namespace {

constexpr int64_t kChunkBytes = 512 << 10;
constexpr int64_t kSharedTurnBytes = 128 << 10;
constexpr int64_t kMinChunk = 2048;
constexpr int64_t kProductBytes = 4 << 20;
// Disks want larger pieces than caches do.
constexpr int64_t kWriteBytes = 1 << 20, kWriteBufferBytes = 8 << 20;

// The bytes that one element of a group brings into the cache: each input once, and one output.
int64_t bytes_per_element(const Table& table, int64_t first_job, int64_t last_job,
                          std::vector<Operand>& inputs) {
  int64_t bytes = item_size(table.jobs[first_job].out.dtype);
  inputs.clear();
  for (const Job* job = table.jobs + first_job; job < table.jobs + last_job; ++job) {
    for (int k = 0; k < job->inputs; ++k) {
      if (table.weights[job->first_weight + k] == 0) continue;
      const Operand& input = table.inputs[job->first_input + k];
      // The inputs of one job are taken to differ, which spares most tables the sorting.
      if (last_job - first_job == 1) {
        bytes += item_size(input.dtype);
      } else {
        inputs.push_back(input);
      }
    }
  }
  const auto place = [](const Operand& operand) {
    return std::pair(operand.store, operand.offset);
  };
  std::sort(inputs.begin(), inputs.end(), [&](auto& a, auto& b) { return place(a) < place(b); });
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (i == 0 || place(inputs[i]) != place(inputs[i - 1])) bytes += item_size(inputs[i].dtype);
  }
  return bytes;
}

// A step of about `step` elements that is whole tiles of a job's products, or `step` if it has
// none. Each step reads all of a right factor, so a high rank needs more rows to repay that.
int64_t in_tiles(const Table& table, const Stores& stores, const Job& job, int64_t step) {
  int64_t columns = 0, rank = 0, bytes = 0;
  for_each_read(job.op, table.weights + job.first_weight, job.inputs, [&](int k) {
    if (const Extent* product = stores.multiplied(table.inputs[job.first_input + k])) {
      columns = product->columns, rank = std::max<int64_t>(rank, product->rank);
      bytes += columns * item_size(product->dtype);
    }
  });
  if (columns == 0 || kTileRows * bytes > kProductBytes) return step;
  const int64_t rows = std::min(std::max(step / columns, rank / 4), kProductBytes / bytes);
  return (rows + kTileRows - 1) / kTileRows * kTileRows * columns;
}

}  // namespace

Schedule::Schedule(const Table& table, const Stores& stores, bool whole_jobs) {
  std::vector<Operand> inputs;
  groups_.reserve(table.size);
  int64_t room = 0;  // in the last turn
  for (int64_t first = 0, last; first < table.size; first = last) {
    const Job& head = table.jobs[first];
    for (last = first; last < table.size; ++last) {
      if (!advance_together(head, table.jobs[last])) break;
      check_job(table.jobs[last], table, stores);
    }
    if (head.count == 0) continue;
    const int64_t width = bytes_per_element(table, first, last, inputs);
    int64_t step = kMinChunk;
    while (step < head.count && 2 * step * width <= kChunkBytes * 3 / 2) step *= 2;
    step = whole_jobs ? head.count : in_tiles(table, stores, head, step);
    int64_t length = step;
    if (stores.is_file(head.out)) {
      writes_files_ = true;
      const int64_t most = std::min(kWriteBytes, kWriteBufferBytes / (last - first));
      while (2 * length * item_size(head.out.dtype) <= most) length *= 2;
    }
    const int64_t cost = width * (last - first);
    const Chunk whole{first, last, head.start, head.start + head.count, step};
    const int64_t bytes = head.count * cost;
    const int64_t chunks = head.count <= length ? 1 : (head.count + length - 1) / length;
    if (chunks > 1 || bytes > room) turns_ += chunks, room = chunks > 1 ? 0 : kSharedTurnBytes;
    groups_.push_back({whole, length, turns_ - chunks, turns_ - 1, bytes_, cost});
    bytes_ += bytes, room -= bytes;
  }
}

const Schedule::Group* Schedule::first_group(int64_t turn) const {
  const auto is_earlier = [turn](const Group& group) { return group.last_turn < turn; };
  return &*std::partition_point(groups_.begin(), groups_.end(), is_earlier);
}

double Schedule::progress(int64_t turn) const {
  const Group& group = *first_group(turn);
  const int64_t within = (turn - group.first_turn) * group.length * group.bytes_per_element;
  return double(group.bytes_before + within) / double(bytes_);
}

}  // namespace ckpt
