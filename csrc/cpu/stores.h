// The memory blocks and files that a job table refers to, for the length of one call.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/mix.h"

namespace ckpt {

constexpr int64_t kPage = 4096;

// A failed system call on a file; `code` is its errno, or 0 if the file ended early.
struct FileError : std::runtime_error {
  FileError(const std::string& path, int error) : std::runtime_error(path), code(error) {}
  int code;
};

struct Extent {
  uint64_t address;
  int64_t size;
  // With columns, the store is a Product of that size. At the address is its right factor, and
  // then its left one.
  int64_t columns = 0;
  int32_t rank = 0;
  int32_t dtype = kF32;
};

struct FileSpec {
  int32_t store;
  std::string path;
  bool writable;
};

class Stores;

// A store whose bytes are the outputs of another table's jobs. They are worked out as they are
// read, a chunk at a time, and so stay in the cache.
struct Derived {
  Table table;
  Stores* stores;
  std::function<void(int64_t job, Fault fault)> report;  // it may throw, to stop the work
  std::vector<const Job*> by_place = {};                 // in the order of their bytes
};

class Stores {
 public:
  // Every store has an extent. Those listed in `files` are read and written by system calls.
  Stores(const Extent* extents, int64_t count, const std::vector<FileSpec>& files);
  ~Stores();

  // The other table and its stores must outlive this.
  void derive(int32_t store, Derived derived);
  bool derives() const { return !derived_.empty(); }
  const Derived* derived(const Operand& operand) const {
    return derived_.empty() ? nullptr : derived_[operand.store].get();
  }

  // Throws unless the elements lie inside the operand's store.
  void check(const Operand& operand, int64_t start, int64_t count) const;
  bool is_file(const Operand& operand) const {
    return operand.store >= 0 && !files_.empty() && files_[operand.store];
  }
  // The extent of an operand's store, if that is a product.
  const Extent* multiplied(const Operand& operand) const {
    const bool known = operand.store >= 0 && operand.store < count_;
    return known && extents_[operand.store].columns ? extents_ + operand.store : nullptr;
  }
  char* address(const Operand& operand) const {
    return reinterpret_cast<char*>(extents_[operand.store].address + operand.offset);
  }
  void read(int32_t store, int64_t offset, char* to, int64_t size);
  void write(int32_t store, int64_t offset, const char* from, int64_t size);
  // Only once this has returned are the writes known to have worked.
  void close_files();

 private:
  struct File {
    FileSpec spec;
    std::atomic<int> descriptor{-1}, direct_descriptor{-1};
    std::atomic<bool> refuses_direct{false};
    std::atomic<int64_t> written{0};
  };
  class Descriptor;
  std::atomic<int>& kept_open() { return parent_ ? parent_->kept_open() : kept_open_; }
  bool write_direct(int32_t store, int64_t offset, const char* from, int64_t size);
  void write_cached(int32_t store, int64_t offset, const char* from, int64_t size);

  const Extent* extents_;
  int64_t count_;
  std::vector<std::unique_ptr<File>> files_;
  std::vector<std::unique_ptr<Derived>> derived_;
  Stores* parent_ = nullptr;  // whose allowance of open files this shares
  std::atomic<int> kept_open_{0};
};

// For the tensor that starts `offset` bytes into the store.
inline Product product_of(const Extent& extent, int64_t offset) {
  const int64_t size = item_size(extent.dtype);
  const int64_t padded = (extent.columns + kColumnMultiple - 1) / kColumnMultiple * kColumnMultiple;
  const int64_t first = offset / size, rows = first / extent.columns;
  const uint64_t left = extent.address + (padded + rows) * extent.rank * size;
  return {reinterpret_cast<const char*>(left), reinterpret_cast<const char*>(extent.address),
          extent.columns, first % extent.columns, extent.rank};
}

// Where a job's first element lies in the store of its output.
inline int64_t first_byte(const Job& job) {
  return job.out.offset + job.start * item_size(job.out.dtype);
}

// Throws unless a job's operands lie inside their stores, and suit its operation.
void check_job(const Job& job, const Table& table, const Stores& stores);

}  // namespace ckpt
