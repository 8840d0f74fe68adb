#include "cpu/windows.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace ckpt {
namespace {

constexpr int64_t kAlignment = 64;
constexpr Operand kUnread{0, -1, kBytes};

bool before(const Operand& a, const Operand& b) {
  return std::tie(a.store, a.offset, a.dtype) < std::tie(b.store, b.offset, b.dtype);
}

// Gives a span of an operand a place in a buffer, with element `start` aligned, and returns
// the operand there.
Operand stage(Transfers& transfers, int32_t buffer, const Operand& operand, int64_t start,
              Span span) {
  const int64_t size = item_size(operand.dtype), skipped = span.begin * size;
  const int64_t at = transfers.bytes + ((span.begin - start) * size & (kAlignment - 1));
  const int64_t bytes = (span.end - span.begin) * size;
  transfers.list.push_back({operand.store, operand.offset + skipped, bytes, at});
  transfers.bytes = (at + bytes + kAlignment - 1) / kAlignment * kAlignment;
  return {at - skipped, buffer, operand.dtype};
}

}  // namespace

Windows::Windows(const Table& table, std::vector<bool> loaded, std::vector<bool> saved,
                 int64_t granule)
    : table_(table), loaded_(std::move(loaded)), saved_(std::move(saved)), granule_(granule) {
  for (int64_t j = 0; j < table.size; ++j) total_ += table.jobs[j].count;
  open_group();
}

void Windows::open_group() {
  first_ = last_;
  while (first_ < table_.size && table_.jobs[first_].count == 0) ++first_;
  skipped_ = bytes_per_element_ = transfers_ = 0;
  distinct_.clear();
  for (last_ = first_; last_ < table_.size; ++last_) {
    const Job& job = table_.jobs[last_];
    if (!advance_together(table_.jobs[first_], job)) break;
    if (is_saved(job.out)) bytes_per_element_ += item_size(job.out.dtype), ++transfers_;
    for_each_read(job.op, table_.weights + job.first_weight, job.inputs, [&](int k) {
      const Operand& input = table_.inputs[job.first_input + k];
      if (is_loaded(input)) distinct_.push_back(input);
    });
  }
  std::sort(distinct_.begin(), distinct_.end(), before);
  const auto same = [](const Operand& a, const Operand& b) { return !before(a, b); };
  distinct_.erase(std::unique(distinct_.begin(), distinct_.end(), same), distinct_.end());
  for (const Operand& input : distinct_) bytes_per_element_ += item_size(input.dtype), ++transfers_;
}

Window Windows::next(int64_t budget) {
  Window window;
  for (; first_ < table_.size; open_group()) {
    const int64_t left = table_.jobs[first_].count - skipped_;
    const int64_t room = budget - window.loads.bytes - window.saves.bytes - kAlignment * transfers_;
    int64_t count = left;
    if (bytes_per_element_ > 0 && left > room / bytes_per_element_) {
      const int64_t least = window.jobs.empty() ? std::min(left, granule_) : 0;
      count = std::max(room / bytes_per_element_ / granule_ * granule_, least);
    }
    if (count > 0) add_piece(window, count);
    if (count < left) break;
  }
  window.done = total_ > 0 ? double(done_) / double(total_) : 1;
  return window;
}

void Windows::add_piece(Window& window, int64_t count) {
  const auto buffer = int32_t(loaded_.size());
  const int64_t start = table_.jobs[first_].start + skipped_;
  const Span own{start, start + count};
  const auto place_of = [&](const Operand& input) {
    return std::lower_bound(distinct_.begin(), distinct_.end(), input, before) - distinct_.begin();
  };
  std::vector<Span> spans(distinct_.size(), own);
  for (const Job* job = table_.jobs + first_; table_.masks && job < table_.jobs + last_; ++job) {
    const Span read = span_read(table_, *job, own.begin, own.end);
    for_each_read(job->op, table_.weights + job->first_weight, job->inputs, [&](int k) {
      const Operand& input = table_.inputs[job->first_input + k];
      if (!is_loaded(input)) return;
      Span& span = spans[place_of(input)];
      span = {std::min(span.begin, read.begin), std::max(span.end, read.end)};
    });
  }
  std::vector<Operand> buffered;
  for (size_t i = 0; i < spans.size(); ++i) {
    buffered.push_back(stage(window.loads, buffer, distinct_[i], start, spans[i]));
  }
  for (int64_t j = first_; j < last_; ++j) {
    const Job& whole = table_.jobs[j];
    const double* weights = table_.weights + whole.first_weight;
    Job job = whole;
    job.start += skipped_, job.count = count, job.group = first_;
    job.first_input = job.first_weight = window.inputs.size();
    if (is_saved(job.out)) job.out = stage(window.saves, buffer + 1, job.out, start, own);
    window.inputs.resize(job.first_input + job.inputs, kUnread);
    for_each_read(job.op, weights, job.inputs, [&](int k) {
      const Operand& input = table_.inputs[whole.first_input + k];
      window.inputs[job.first_input + k] = is_loaded(input) ? buffered[place_of(input)] : input;
    });
    window.weights.insert(window.weights.end(), weights, weights + job.inputs);
    if (const Mask* masks = mix_of(table_, whole).masks) {
      window.masks.insert(window.masks.end(), masks, masks + job.inputs);
    }
    window.jobs.push_back(job);
    window.origins.push_back(j);
    done_ += count;
  }
  skipped_ += count;
}

}  // namespace ckpt
