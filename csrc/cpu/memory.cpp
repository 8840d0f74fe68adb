#include "cpu/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <new>
#include <system_error>
#include <unordered_map>
#include <vector>

namespace ckpt {
namespace {

// No huge pages: they are faster back to back, but a virtual machine hands free ones back to its
// host, and after a few idle seconds they cost four times as much as small ones.
void* allocate(int64_t size) {
  void* data = nullptr;
  if (posix_memalign(&data, 64, size) != 0) throw std::bad_alloc();
  return data;
}

class Pool {
 public:
  void* take(int64_t size) {
    const auto found = by_size_.find(size);
    if (found == by_size_.end()) {
      // The shapes have changed, so what waits here gives way to the new ones.
      shrink_to(bytes - size);
      return allocate(size);
    }
    void* data = found->second.back();
    found->second.pop_back();
    if (found->second.empty()) by_size_.erase(found);
    bytes -= size;
    return data;
  }

  void give(void* data, int64_t size) {
    if (bytes + size > limit) return free(data);
    by_size_[size].push_back(data);
    bytes += size;
  }

  void shrink_to(int64_t target) {
    while (bytes > target && !by_size_.empty()) free(take(by_size_.begin()->first));
  }

  int64_t bytes = 0;
  int64_t limit = 0;

 private:
  std::unordered_map<int64_t, std::vector<void*>> by_size_;
};

// Never destroyed: tensors may be freed after static destructors have run.
Pool& pool = *new Pool;

}  // namespace

Mapping::Mapping(int descriptor, int64_t bytes)
    : data(mmap(nullptr, bytes, PROT_READ, MAP_SHARED, descriptor, 0)), size(bytes) {
  if (data == MAP_FAILED) throw std::system_error(errno, std::generic_category());
}

Mapping::~Mapping() { munmap(data, size); }

bool populate([[maybe_unused]] char* data, [[maybe_unused]] int64_t size) {
#ifdef MADV_POPULATE_WRITE
  // For less, asking would cost more than it saves.
  constexpr int64_t kWorthAsking = 64 << 10;
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t first = uintptr_t(data) & -page, middle = uintptr_t(data + size / 2) & -page;
  unsigned char resident = 1;
  if (size < kWorthAsking || mincore(reinterpret_cast<void*>(middle), 1, &resident) != 0 ||
      resident & 1) {
    return false;
  }
  madvise(reinterpret_cast<void*>(first), uintptr_t(data) + size - first, MADV_POPULATE_WRITE);
  return true;
#else
  return false;
#endif
}

Block::Block(int64_t bytes) : size(bytes), data(pool.take(bytes)) {}
Block::~Block() { pool.give(data, size); }
int64_t Block::pooled_bytes() { return pool.bytes; }
void Block::empty_pool() { pool.shrink_to(0); }

void Block::limit_pool(int64_t bytes) {
  pool.limit = bytes;
  pool.shrink_to(bytes);
}

}  // namespace ckpt
