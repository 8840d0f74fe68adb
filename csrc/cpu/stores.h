// The memory blocks and files that a job table refers to, for the length of one call.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <tuple>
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
};

struct FileSpec {
  int32_t store;
  std::string path;
  bool writable;
};

class Stores {
 public:
  // Every store has an extent. Those listed in `files` are read and written by system calls.
  Stores(const Extent* extents, int64_t count, const std::vector<FileSpec>& files);
  ~Stores();

  // Throws unless the elements lie inside the operand's store.
  void check(const Operand& operand, int64_t start, int64_t count) const;
  bool is_file(const Operand& operand) const {
    return operand.store >= 0 && !files_.empty() && files_[operand.store];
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
  bool write_direct(int32_t store, int64_t offset, const char* from, int64_t size);
  void write_cached(int32_t store, int64_t offset, const char* from, int64_t size);

  const Extent* extents_;
  int64_t count_;
  std::vector<std::unique_ptr<File>> files_;
  std::atomic<int> kept_open_{0};
};

// Throws unless a job's operands lie inside their stores, and suit its operation.
void check_job(const Job& job, const Table& table, const Stores& stores);

// Memory for one thread's current chunk, aligned to a page and reused for the next.
class Scratch {
 public:
  char* reserve(int64_t size);

 private:
  std::unique_ptr<char[]> bytes_;
  int64_t capacity_ = 0;
};

// Gives one thread the inputs of jobs, reading those in files once per chunk.
class Reader {
 public:
  Reader(const Table& table, Stores& stores) : table_(table), stores_(stores) {}
  // A mix with no output yet, valid for elements [begin, end) until the next call.
  Mix gather(const Job& job, int64_t begin, int64_t end);
  void next_chunk() { fetched_.clear(); }

 private:
  Tensor fetch(const Operand& operand, int64_t begin, int64_t end);

  const Table& table_;
  std::vector<Tensor> inputs_;
  std::vector<double> weights_;
  Stores& stores_;
  std::map<std::tuple<int32_t, int64_t, int64_t>, char*> fetched_;
  std::vector<Scratch> buffers_;
};

// Where element 0 would lie, for a buffer that starts `skipped` bytes into a tensor.
inline char* rebased(char* buffer, int64_t skipped) {
  return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(buffer) - skipped);
}

}  // namespace ckpt
