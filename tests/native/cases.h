// Seeded job tables that cover every dtype, operation, alignment and special value.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <random>
#include <vector>

#include "core/convert.h"
#include "cpu/run.h"

#define CHECK(condition)                                                    \
  if (!(condition)) {                                                       \
    fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
    exit(1);                                                                \
  }

namespace ckpt {

// Every tensor is an allocation of its own that ends where it does, so that ASan sees an overrun.
// Bytes before it, and before each job's start, are guards that the comparison covers.
class Case {
 public:
  explicit Case(uint32_t seed) : random_(seed) {
    for (int job = 0, count = 1 + pick(4); job < count; ++job) add_job(job, seed % 50 == 0);
  }

  Table table() const {
    return {jobs.data(), int64_t(jobs.size()), inputs.data(), weights.data(), masks.data()};
  }

  std::vector<Extent> extents() {
    std::vector<Extent> result;
    for (auto& store : stores) result.push_back({uintptr_t(store.data()), int64_t(store.size())});
    for (auto [store, product] : products_)
      product.address = result[store].address, result[store] = product;
    return result;
  }

  // Makes some inputs of the plain sums products, whose factors are new stores.
  void add_products() {
    for (const Job& job : jobs) {
      const int64_t usual = pick(2) ? 4 + 4 * pick(40) : 1 + pick(150);
      for (int k = 0; job.op == kSum && k < job.inputs; ++k) {
        if (pick(2)) continue;
        const int64_t columns = pick(8) ? usual : 1 + pick(150),
                      first = pick(8) ? columns * pick(3) : pick(9);
        const int64_t rows = (first + job.start + job.count + columns - 1) / columns;
        const int32_t rank = kRankMultiple * pick(3), dtype = pick(8) ? kF32 : kF64,
                      size = item_size(dtype);
        const int64_t length =
            rank * (rows + (columns + kColumnMultiple - 1) / kColumnMultiple * kColumnMultiple);
        const auto store = int32_t(stores.size());
        stores.emplace_back(length * size);
        const bool wild = pick(9) == 0;
        fill({0, store, dtype}, length, random_(), false, wild);
        products_[store] = {0, rows * columns * size, columns, rank, dtype};
        inputs[job.first_input + k] = {first * size, store, dtype};
      }
    }
  }

  std::vector<Fault> run_on_cpu(const Kernels& kernels, int threads) {
    const std::vector<Extent> places = extents();
    Stores view(places.data(), places.size(), {});
    std::vector<Fault> faults(jobs.size());
    run(table(), view, Schedule(table(), view), kernels, {threads, nullptr, 1 << 18}, false,
        faults.data());
    return faults;
  }

  std::vector<std::vector<char>> stores;
  std::vector<Job> jobs;
  std::vector<Operand> inputs;
  std::vector<double> weights;
  std::vector<Mask> masks;

 private:
  int pick(int choices) { return int(random_() % choices); }

  void add_job(int number, bool large) {
    // kEqual gets equal inputs, since a difference would end the run early.
    const Op ops[] = {kSum,         kSum,    kSum,        kSum,         kEqual,
                      kPick,        kDeltas, kElectedSum, kElectedMean, kDeltas,
                      kElectedMean, kByLine, kClamped,    kVaried,      kShared};
    Job job{};
    job.op = ops[pick(sizeof ops / sizeof *ops)];
    job.role = pick(4) != 0 ? kWeight : job.op == kSum && pick(2) ? kPicked : kVariance;
    aligned_ = pick(2);  // the wide accesses of a GPU need every tensor to be
    job.inputs = job.op == kClamped ? 2 : 1 + pick(pick(2) ? 4 : 8);
    job.start = !aligned_ && pick(3) == 0 ? pick(70) : 0;
    job.count = job.op == kPick ? 1 + pick(8) : large ? 150000 + pick(999) : pick(700);
    job.first_input = job.first_weight = inputs.size();
    job.group = number;
    const int64_t length = job.start + job.count;
    const bool alike = pick(2), wild = pick(3) == 0;
    const int common = pick(2) ? kBF16 : pick(6);
    const bool by_row = job.op == kByLine || (has_masks(job.op) && job.op < kByLine && pick(2));
    const int64_t row = by_row ? 1 + pick(pick(2) ? 9 : 300) : 0;
    const bool duels = by_row && job.op != kByLine && pick(2), by_column = pick(2);
    const uint32_t shared = random_();
    double total = 0;
    for (int k = 0; k < job.inputs; ++k) {
      const int dtype = is_exact(job.op) ? kBytes : alike ? common : pick(6);
      inputs.push_back(add_store(dtype, length));
      fill(inputs.back(), length, shared, job.op == kEqual, wild);
      double weight = pick(5) == 0 ? 0 : (pick(2001) - 700) / 1000.0;
      if (k == job.inputs - 1 && pick(2)) weight = 1 - total;
      total += weight;
      weights.push_back(job.op >= kByLine || (has_masks(job.op) && k == 0) ? 1 : weight);
      const Cut keep{pick(3) ? 0x3f000000 : -1, pick(700)},
          drop{pick(2) ? 0x40400000 : -1, pick(700)};
      masks.push_back({keep, drop, uint64_t{random_()} * 0x9e3779b97f4a7c15,
                       pick(2) * (int64_t{1} << 31), 0.5 + pick(3), row, length, duels, by_column,
                       pick(4) * (int64_t{1} << 30),
                       by_row && !duels ? add_factors(by_column ? row : length / row + 1) : 0});
    }
    job.out = add_store(is_exact(job.op) ? kBytes : alike && pick(2) ? common : pick(6), length);
    jobs.push_back(job);
  }

  uint64_t add_factors(int64_t count) {
    auto& own = *factors_.emplace_back(std::make_shared<std::vector<double>>(count));
    for (double& factor : own) factor = pick(2001) / 1000.0;
    return reinterpret_cast<uintptr_t>(own.data());
  }

  Operand add_store(int dtype, int64_t length) {
    const int offset = aligned_ || pick(2) ? 16 : 1 + pick(17);
    stores.emplace_back(offset + length * item_size(dtype), char(0xa5));
    return {offset, int32_t(stores.size() - 1), dtype};
  }

  // Inputs agree on some elements, as `shared` draws them. `wild` mixes in arbitrary bit patterns.
  void fill(const Operand& operand, int64_t length, uint32_t shared, bool equal, bool wild) {
    std::mt19937 common(shared);
    char* data = stores[operand.store].data() + operand.offset;
    const int size = item_size(operand.dtype);
    for (int64_t i = 0; i < length; ++i) {
      const uint32_t choice = common(), ours = random_(), theirs = common();
      const uint32_t draw = equal || choice % 4 == 0 ? theirs : ours;
      if (operand.dtype == kBytes || (wild && choice % 7 == 0)) {
        const uint64_t bits = draw * 0x9e3779b97f4a7c15;
        memcpy(data + i * size, reinterpret_cast<const char*>(&bits) + 8 - size, size);
      } else if (wild && choice % 31 == 0) {
        store_special(data, operand.dtype, i, draw % 3 == 0, draw & 8);
      } else {
        const double value[1] = {(int(draw % 65) - 32) / 8.0 +
                                 (draw >> 20 & 1) * 1e-3 * (draw >> 24)};
        store<Scalar<double>>(data, operand.dtype, i, value);
      }
    }
  }

  std::vector<std::shared_ptr<std::vector<double>>> factors_;  // copies of a case share them
  std::map<int32_t, Extent> products_;
  std::mt19937 random_;
  bool aligned_ = false;
};

}  // namespace ckpt
