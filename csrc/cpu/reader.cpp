#include "cpu/reader.h"

#include <algorithm>
#include <cstring>

namespace ckpt {

// Elements of all its inputs that a derived job reads at a time.
constexpr int64_t kInnerElements = 1 << 18;

// The first job that has bytes from `offset` on.
static std::vector<const Job*>::const_iterator job_at(const Derived& derived, int64_t offset) {
  const auto& jobs = derived.by_place;
  return std::partition_point(jobs.begin(), jobs.end(), [offset](const Job* job) {
    return first_byte(*job) + job->count * item_size(job->out.dtype) <= offset;
  });
}

// If elements [begin, end) of an operand are just a cast to 16 bits, what they are a cast of.
static const Operand* cast_from(const Stores& stores, const Operand& operand, int64_t begin,
                                int64_t end) {
  const Derived* derived = stores.derived(operand);
  if (!derived || item_size(operand.dtype) != 2) return nullptr;
  const auto found = job_at(*derived, operand.offset + 2 * begin);
  if (found == derived->by_place.end()) return nullptr;
  const Job& job = **found;
  const Operand& source = derived->table.inputs[job.first_input];
  const bool covers = job.out.offset == operand.offset && job.out.dtype == operand.dtype &&
                      job.start <= begin && end <= job.start + job.count;
  const bool casts = job.inputs == 1 && job.op == kSum && job.role == kWeight &&
                     derived->table.weights[job.first_weight] == 1 && source.dtype != kF64;
  return covers && casts ? &source : nullptr;
}

char* Scratch::reserve(int64_t size) {
  if (capacity_ < size) bytes_.reset(new char[(capacity_ = size) + kPage]);
  return bytes_.get() + (-reinterpret_cast<uintptr_t>(bytes_.get()) & (kPage - 1));
}

Mix Reader::gather(const Table& table, Stores& stores, const Job& job, int64_t begin, int64_t end) {
  return gather(table, stores, job, begin, end, false);
}

std::optional<Mix> Reader::gather_uncast(const Table& table, Stores& stores, const Job& job,
                                         int64_t begin, int64_t end) {
  if (!stores.derives() || job.role != kWeight || (end - begin) % kRoundingBlock != 0) return {};
  const Span read = span_read(table, job, begin, end);
  bool casts = false, wide = job.out.dtype == kF64;
  for_each_read(job.op, table.weights + job.first_weight, job.inputs, [&](int k) {
    const Operand& input = table.inputs[job.first_input + k];
    casts |= cast_from(stores, input, read.begin, read.end) != nullptr, wide |= input.dtype == kF64;
  });
  if (!casts || wide) return {};
  return gather(table, stores, job, begin, end, true);
}

Mix Reader::gather(const Table& table, Stores& stores, const Job& job, int64_t begin, int64_t end,
                   bool uncast) {
  Mix mix = mix_of(table, job);
  const Span read = span_read(table, job, begin, end);
  begin = read.begin, end = read.end;
  inputs_.resize(job.inputs);
  if (job.role == kPicked) weights_.resize(job.inputs), keep_heaviest(mix, weights_.data());
  for_each_read(job.op, mix.weights, job.inputs, [&](int k) {
    const Operand& input = table.inputs[job.first_input + k];
    if (const Operand* source = uncast ? cast_from(stores, input, begin, end) : nullptr) {
      inputs_[k] = fetch(*stores.derived(input)->stores, *source, begin, end);
      inputs_[k].rounded_to = input.dtype;
    } else {
      inputs_[k] = fetch(stores, input, begin, end);
    }
  });
  mix.inputs = inputs_.data();
  classify(mix);
  return mix;
}

Tensor Reader::fetch(Stores& stores, const Operand& operand, int64_t begin, int64_t end) {
  const Derived* derived = stores.derived(operand);
  const Extent* product = stores.multiplied(operand);
  if (!derived && !product && !stores.is_file(operand))
    return {stores.address(operand), operand.dtype};
  const int64_t skipped = begin * item_size(operand.dtype), offset = operand.offset + skipped;
  const int64_t size = (end - begin) * item_size(operand.dtype);
  char*& data = fetched_[{&stores, operand.store, offset, size}];
  if (!data) {
    if (buffers_.size() < fetched_.size()) buffers_.emplace_back();
    Scratch& buffer = buffers_[fetched_.size() - 1];
    if (product) {
      data = multiply(*product, offset, size, buffer);
    } else if (derived) {
      if (!inner_) inner_ = std::make_unique<Reader>(kernels_);
      inner_->work_out(*derived, offset, data = buffer.reserve(size), size);
    } else {
      stores.read(operand.store, offset, data = buffer.reserve(size), size);
    }
  }
  return {rebased(data, skipped), operand.dtype};
}

// Works out the rows that hold some bytes of a product, and says where those are.
char* Reader::multiply(const Extent& extent, int64_t offset, int64_t size, Scratch& buffer) {
  const int64_t row = extent.columns * item_size(extent.dtype);
  const int64_t begin = offset / row, end = (offset + size + row - 1) / row;
  char* const rows = buffer.reserve((end - begin) * row);
  kernels_.multiply(product_of(extent, 0), extent.dtype, begin, end, rows);
  return rows + offset % row;
}

void Reader::work_out(const Derived& derived, int64_t offset, char* to, int64_t size) {
  const auto& jobs = derived.by_place;
  auto next = job_at(derived, offset);
  int64_t at = offset;
  for (; next != jobs.end() && first_byte(**next) < offset + size; ++next) {
    const Job& job = **next;
    const int64_t item = item_size(job.out.dtype), first = std::max(at, first_byte(job));
    memset(to + (at - offset), 0, first - at);  // the padding between tensors
    at = std::min(offset + size, first_byte(job) + job.count * item);
    if ((first - job.out.offset) % item != 0 || (at - first) % item != 0) {
      throw std::invalid_argument("a read splits an element of a derived store");
    }
    const Operand& input = derived.table.inputs[job.first_input];
    if (is_exact(job.op) && job.inputs == 1 && derived.stores->is_file(input)) {
      derived.stores->read(input.store, input.offset + first - job.out.offset,
                           to + (first - offset), at - first);
      continue;
    }
    const int64_t last = (at - job.out.offset) / item, step = kInnerElements / job.inputs / 64 * 64;
    for (int64_t begin = (first - job.out.offset) / item; begin < last; begin += step) {
      const int64_t end = std::min(last, begin + step);
      next_chunk();
      Mix mix = gather(derived.table, *derived.stores, job, begin, end);
      mix.out = rebased(to, offset - job.out.offset);
      const Fault fault = kernels_.mix(mix, begin, end, false);
      if (fault != kNoFault) derived.report(&job - derived.table.jobs, fault);
    }
  }
  memset(to + (at - offset), 0, offset + size - at);
}

}  // namespace ckpt
