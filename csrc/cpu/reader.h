// Gives one thread the inputs of jobs, reading or working out each of them once per chunk.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "cpu/isa.h"
#include "cpu/stores.h"

namespace ckpt {

// Memory for one thread's current chunk, aligned to a page and reused for the next.
class Scratch {
 public:
  char* reserve(int64_t size);

 private:
  std::unique_ptr<char[]> bytes_;
  int64_t capacity_ = 0;
};

class Reader {
 public:
  explicit Reader(const Kernels& kernels) : kernels_(kernels) {}

  // A mix with no output yet, valid for elements [begin, end) until the next call.
  Mix gather(const Table& table, Stores& stores, const Job& job, int64_t begin, int64_t end);
  // The same with its casts left for the kernel's load, if it has some and suits such a kernel.
  std::optional<Mix> gather_uncast(const Table& table, Stores& stores, const Job& job,
                                   int64_t begin, int64_t end);
  void next_chunk() { fetched_.clear(); }

 private:
  Mix gather(const Table& table, Stores& stores, const Job& job, int64_t begin, int64_t end,
             bool uncast);
  Tensor fetch(Stores& stores, const Operand& operand, int64_t begin, int64_t end);
  char* multiply(const Extent& extent, int64_t offset, int64_t size, Scratch& buffer);
  void work_out(const Derived& derived, int64_t offset, char* to, int64_t size);

  const Kernels& kernels_;
  std::vector<Tensor> inputs_;
  std::vector<double> weights_;
  std::map<std::tuple<const Stores*, int32_t, int64_t, int64_t>, char*> fetched_;
  std::vector<Scratch> buffers_;
  std::unique_ptr<Reader> inner_;  // for the jobs of derived stores
};

// Where element 0 would lie, for a buffer that starts `skipped` bytes into a tensor.
inline char* rebased(char* buffer, int64_t skipped) {
  return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(buffer) - skipped);
}

}  // namespace ckpt
