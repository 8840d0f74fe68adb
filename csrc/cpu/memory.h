// Memory that outlives a call: mapped files, and the blocks behind output tensors.
#pragma once

#include <cstdint>

namespace ckpt {

// A whole file, read-only. Unlike Python's mmap it holds no descriptor, so there may be thousands.
class Mapping {
 public:
  Mapping(int descriptor, int64_t size);
  Mapping(const Mapping&) = delete;
  ~Mapping();

  void* const data;
  const int64_t size;
};

bool address_space_is_limited();

// If memory has never been touched, gets all its pages in one call and returns true.
bool populate(char* data, int64_t size);

// Faulting in new pages costs more than the arithmetic, so a block that is freed waits in a bounded
// pool for the next request of its size.
class Block {
 public:
  static constexpr int kIdleSeconds = 5;  // after which it leaves the pool

  explicit Block(int64_t size);
  Block(const Block&) = delete;
  ~Block();

  static int64_t pooled_bytes();
  static void limit_pool(int64_t bytes);
  static void empty_pool();

  const int64_t size;
  void* const data;
};

}  // namespace ckpt
