#include "cpu/memory.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <unordered_map>

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace ckpt {
namespace {

// The C allocator would keep the address space of blocks up to 32 MB long after they are freed.
constexpr int64_t kMappedFrom = 1 << 20;

// No huge pages: they are faster back to back, but a virtual machine hands free ones back to its
// host, and after a few idle seconds they cost four times as much as small ones.
void* allocate(int64_t size) {
  void* data = nullptr;
  if (size >= kMappedFrom) {
    data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  } else if (posix_memalign(&data, 64, size) != 0) {
    data = MAP_FAILED;
  }
  if (data == MAP_FAILED) throw std::bad_alloc();
  return data;
}

void release(void* data, int64_t size) {
  size >= kMappedFrom ? void(munmap(data, size)) : free(data);
}

// Lets the kernel take the pages whenever it is short. Until it does, they are as good as ours.
void offer_to_kernel([[maybe_unused]] void* data, [[maybe_unused]] int64_t size) {
#ifdef MADV_FREE
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t first = (uintptr_t(data) + page - 1) & -page,
                  end = (uintptr_t(data) + size) & -page;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_FREE);
#endif
}

// Writing to offered pages takes nearly twice as long, so the first eighth of the pool is spared
// that for a second. A thread that lives while the pool holds anything does the rest.
class Pool {
 public:
  Pool();

  void* take(int64_t size) {
    std::unique_lock<std::mutex> hold(lock_);
    const auto found = by_size_.find(size);
    if (found != by_size_.end()) return pop(found);
    // The shapes have changed, so what waits here gives way to the new ones.
    shrink_to(bytes_ - size);
    hold.unlock();
    return allocate(size);
  }

  void give(void* data, int64_t size) {
    const std::lock_guard<std::mutex> hold(lock_);
    if (bytes_ + size > limit_ || !is_looked_after()) return release(data, size);
    const bool offered = unoffered_ + size > limit_ / 8;
    offered ? offer_to_kernel(data, size) : void(unoffered_ += size);
    by_size_[size].push_back({data, Clock::now(), offered});
    bytes_ += size;
  }

  int64_t bytes() {
    const std::lock_guard<std::mutex> hold(lock_);
    return bytes_;
  }

  void set_limit(int64_t limit) {
    const std::lock_guard<std::mutex> hold(lock_);
    shrink_to(limit_ = limit);
  }

  void empty() {
    const std::lock_guard<std::mutex> hold(lock_);
    shrink_to(0);
    trim();
  }

 private:
  using Clock = std::chrono::steady_clock;
  struct Idle {
    void* data;
    Clock::time_point since;
    bool offered;
  };
  using BySize = std::unordered_map<int64_t, std::deque<Idle>>;

  void* pop(BySize::iterator found, bool oldest = false) {
    auto& [size, blocks] = *found;
    const Idle idle = oldest ? blocks.front() : blocks.back();
    oldest ? blocks.pop_front() : blocks.pop_back();
    bytes_ -= size, unoffered_ -= idle.offered ? 0 : size;
    if (blocks.empty()) by_size_.erase(found);
    return idle.data;
  }

  void drop_oldest(BySize::iterator found) {
    const int64_t size = found->first;
    release(pop(found, true), size);
  }

  void shrink_to(int64_t target) {
    while (bytes_ > target && !by_size_.empty()) drop_oldest(by_size_.begin());
  }

  static void trim() {
#ifdef __GLIBC__
    malloc_trim(0);  // or the allocator would keep the small blocks in its turn
#endif
  }

  // Starts the thread if need be. Under a limit on address space, which offered pages count
  // against, nothing is kept.
  bool is_looked_after() {
    if (bytes_ == 0 && address_space_is_limited()) return false;
    try {
      if (!looked_after_) std::thread(&Pool::look_after, this).detach();
    } catch (const std::system_error&) {
      return false;
    }
    return looked_after_ = true;
  }

  void look_after() {
    using namespace std::chrono_literals;
    for (;;) {
      std::this_thread::sleep_for(250ms);
      const std::lock_guard<std::mutex> hold(lock_);
      const auto now = Clock::now();
      bool freed = false;
      const bool limited = address_space_is_limited();
      for (auto next = by_size_.begin(); next != by_size_.end();) {
        const auto found = next++;
        size_t expired = 0;
        for (Idle& idle : found->second) {
          if (limited || now - idle.since > std::chrono::seconds(Block::kIdleSeconds)) {
            ++expired;
          } else if (!idle.offered && now - idle.since > 1s) {
            offer_to_kernel(idle.data, found->first);
            idle.offered = true, unoffered_ -= found->first;
          }
        }
        for (; expired > 0; --expired, freed = true) drop_oldest(found);
      }
      if (freed) trim();
      if (!(looked_after_ = bytes_ > 0)) return;
    }
  }

  std::mutex lock_;
  BySize by_size_;
  int64_t bytes_ = 0, unoffered_ = 0, limit_ = 0;
  bool looked_after_ = false;
};

// Never destroyed: tensors may be freed after static destructors have run.
Pool& pool = *new Pool;

// A child has no such thread, and no use for its parent's blocks.
Pool::Pool() {
  const auto in_child = [] {
    pool.shrink_to(0);
    pool.looked_after_ = false;
    pool.lock_.unlock();
  };
  pthread_atfork([] { pool.lock_.lock(); }, [] { pool.lock_.unlock(); }, in_child);
}

}  // namespace

bool address_space_is_limited() {
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    if (rlimit limit; getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
      return true;
  }
  return false;
}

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
int64_t Block::pooled_bytes() { return pool.bytes(); }
void Block::empty_pool() { pool.empty(); }
void Block::limit_pool(int64_t bytes) { pool.set_limit(bytes); }

}  // namespace ckpt
