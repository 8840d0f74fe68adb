// Lays out a job table for the GPU, in one buffer, and chooses the kernel for each job.
#pragma once

#include <optional>
#include <vector>

#include "core/launch.h"
#include "cpu/spline.h"
#include "cpu/stores.h"

namespace ckpt {

class GpuTable {
 public:
  // With a curve, the jobs that have the table's first weights take theirs from it. With `survey`,
  // that kernel measures every job. Of the stores, it needs to know only which are products.
  GpuTable(const Table& table, const Stores& stores, const FittedSpline* curve,
           std::optional<Kernel> survey);

  int64_t size() const { return size_; }
  // The faults come last, so that one copy brings them back with any results that follow.
  int64_t faults_offset() const { return faults_; }

  // Fills a buffer that will be copied to `address`, and returns the launches, in order. `stores`
  // has addresses on the device. Both `buffer` and `address` are aligned to 16 bytes.
  std::vector<Launch> write(char* buffer, uint64_t address, const Stores& stores) const;

 private:
  bool is_on_curve(const Job& job) const { return curve_ && job.first_weight == 0; }
  Tiles tiles_of(const Job& job, const Stores& stores) const;
  Kernel kernel_for(const Job& job) const;
  void add_tasks(int64_t first, int64_t last, const Stores& stores);
  void write_jobs(char* buffer, uint64_t address, const Stores& stores) const;

  const Table table_;
  const FittedSpline* const curve_;
  const std::optional<Kernel> survey_;
  std::vector<std::vector<BlockTask>> tasks_;  // for each kernel
  // Offsets in the buffer, after the jobs.
  int64_t terms_, inputs_, weights_, masks_, factors_, products_, spline_, first_task_, faults_,
      size_;
};

}  // namespace ckpt
