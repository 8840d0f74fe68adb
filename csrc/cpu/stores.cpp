#include "cpu/stores.h"

#include <fcntl.h>
#include <unistd.h>
#ifdef __linux__
#include <linux/magic.h>
#include <sys/vfs.h>
#endif

#include <algorithm>
#include <cerrno>
#include <utility>

namespace ckpt {

// Files past this many are opened for each access, so that any number fits any descriptor limit.
constexpr int kMaxKeptOpen = 32;
constexpr int64_t kWriteBehindBytes = 8 << 20;

constexpr int64_t kDirectFrom = 256 << 10;

// NFS and FUSE may report a failed write, or a full quota, only when the file is closed.
static void close_checked(int descriptor, const FileSpec& spec) {
  if (descriptor >= 0 && close(descriptor) != 0 && spec.writable && errno != EINTR) {
    throw FileError(spec.path, errno);
  }
}

class Stores::Descriptor {
 public:
  Descriptor(Stores& stores, const File& file, std::atomic<int>& kept, int flags) : value(kept) {
    if (value >= 0) return;
    value = open(file.spec.path.c_str(), flags | O_CLOEXEC);
    if (value < 0) throw FileError(file.spec.path, errno);
    is_new = true;
    int none = -1;
    owned_ = stores.kept_open() >= kMaxKeptOpen || !kept.compare_exchange_strong(none, value);
    if (!owned_) ++stores.kept_open();
  }
  ~Descriptor() {
    if (owned_) close(value);
  }
  // After writing. A descriptor that is kept open is checked by `Stores::close_files` instead.
  void finish(const File& file) {
    if (std::exchange(owned_, false)) close_checked(value, file.spec);
  }
  int value;
  bool is_new = false;

 private:
  bool owned_ = false;
};

Stores::Stores(const Extent* extents, int64_t count, const std::vector<FileSpec>& files)
    : extents_(extents), count_(count), files_(files.empty() ? 0 : count) {
  for (const FileSpec& spec : files) {
    files_.at(spec.store) = std::make_unique<File>();
    files_[spec.store]->spec = spec;
  }
}

Stores::~Stores() {
  for (const auto& file : files_) {
    if (file && file->descriptor >= 0) close(file->descriptor);
    if (file && file->direct_descriptor >= 0) close(file->direct_descriptor);
  }
}

void Stores::derive(int32_t store, Derived derived) {
  for (const Job* job = derived.table.jobs; job < derived.table.jobs + derived.table.size; ++job) {
    check_job(*job, derived.table, *derived.stores);
    if (job->count > 0) derived.by_place.push_back(job);
  }
  auto& jobs = derived.by_place;
  std::sort(jobs.begin(), jobs.end(),
            [](auto a, auto b) { return first_byte(*a) < first_byte(*b); });
  for (size_t j = 1; j < jobs.size(); ++j) {
    const Job& job = *jobs[j - 1];
    if (first_byte(job) + job.count * item_size(job.out.dtype) > first_byte(*jobs[j])) {
      throw std::invalid_argument("the jobs of a derived store overlap");
    }
  }
  derived.stores->parent_ = this;
  derived_.resize(count_);
  derived_.at(store) = std::make_unique<Derived>(std::move(derived));
}

void Stores::close_files() {
  for (const auto& derived : derived_) {
    if (derived) derived->stores->close_files();
  }
  for (const auto& file : files_) {
    if (!file) continue;
    close_checked(file->descriptor.exchange(-1), file->spec);
    close_checked(file->direct_descriptor.exchange(-1), file->spec);
  }
  kept_open_ = 0;
}

void Stores::check(const Operand& operand, int64_t start, int64_t count) const {
  const bool known =
      operand.store >= 0 && operand.store < count_ && operand.dtype >= 0 && operand.dtype <= kBytes;
  const __int128 size = item_size(operand.dtype);
  const __int128 first = operand.offset + start * size;
  if (!known || first < 0 || first + count * size > extents_[operand.store].size) {
    throw std::out_of_range("a job reaches outside its store");
  }
}

static void check_masks(const Job& job, const Table& table) {
  if (!table.masks || table.weights[job.first_weight] != 1) {
    throw std::invalid_argument("a job needs masks, and a base of weight one");
  }
  const Mask* const first = table.masks + job.first_input;
  for (const Mask* mask = first; mask < first + job.inputs; ++mask) {
    const bool alike =
        mask->row == first->row && mask->size == first->size && mask->duels == first->duels;
    const bool has_rows = mask->row > 0 && job.start + job.count <= mask->size;
    if (!alike || (mask->factors ? !has_rows : job.op == kByLine) ||
        (mask->duels && (!has_rows || mask->row > kLongestDuelRow))) {
      throw std::invalid_argument("a job's masks do not describe its rows");
    }
  }
}

void check_job(const Job& job, const Table& table, const Stores& stores) {
  if (job.out.store >= 0) {
    stores.check(job.out, job.start, job.count);
    if (stores.derived(job.out) || stores.multiplied(job.out)) {
      throw std::invalid_argument("a job writes to a store that is worked out");
    }
  }
  if (has_masks(job.op)) check_masks(job, table);
  const Span read = span_read(table, job, job.start, job.start + job.count);
  for_each_read(job.op, table.weights + job.first_weight, job.inputs, [&](int k) {
    const Operand& input = table.inputs[job.first_input + k];
    stores.check(input, read.begin, read.end - read.begin);
    if (is_exact(job.op) != (input.dtype == kBytes) ||
        is_exact(job.op) != (job.out.dtype == kBytes)) {
      throw std::invalid_argument("a job's dtypes do not suit its operation");
    }
  });
}

// Repeats pread or pwrite until all the bytes have moved.
template <class Call, class Byte>
static void transfer(Call call, int descriptor, const std::string& path, Byte* data, int64_t size,
                     int64_t offset) {
  for (int64_t done = 0; done < size;) {
    const ssize_t moved = call(descriptor, data + done, size - done, offset + done);
    if (moved > 0) {
      done += moved;
    } else if (moved == 0 || errno != EINTR) {
      throw FileError(path, moved == 0 ? 0 : errno);
    }
  }
}

void Stores::read(int32_t store, int64_t offset, char* to, int64_t size) {
  File& file = *files_[store];
  const Descriptor descriptor(*this, file, file.descriptor, O_RDONLY);
  transfer(pread, descriptor.value, file.spec.path, to, size, offset);
}

void Stores::write(int32_t store, int64_t offset, const char* from, int64_t size) {
  if (!files_[store]->spec.writable) throw std::invalid_argument("a job writes to an input file");
  const int64_t head = -offset & (kPage - 1), pages = (size - head) / kPage * kPage;
  if (pages >= kDirectFrom && write_direct(store, offset + head, from + head, pages)) {
    write_cached(store, offset, from, head);
    write_cached(store, offset + head + pages, from + head + pages, size - head - pages);
  } else {
    write_cached(store, offset, from, size);
  }
}

// An output must reach the disk before it is published. Going through the page cache adds a copy,
// makes threads queue for the file's lock, and pushes the inputs out of memory.
bool Stores::write_direct([[maybe_unused]] int32_t store, [[maybe_unused]] int64_t offset,
                          [[maybe_unused]] const char* from, [[maybe_unused]] int64_t size) {
#ifdef __linux__
  File& file = *files_[store];
  // With larger pages, a cached write could share one with a direct write, and undo it.
  if (file.refuses_direct || sysconf(_SC_PAGESIZE) != kPage) return false;
  try {
    Descriptor descriptor(*this, file, file.direct_descriptor, O_WRONLY | O_DIRECT);
    if (descriptor.is_new) {
      // Network file systems need the cache to keep several writes in flight. Local ones take
      // direct writes in parallel only where the blocks are already allocated.
      struct statfs system;
      const bool local = fstatfs(descriptor.value, &system) == 0 &&
                         (system.f_type == EXT4_SUPER_MAGIC || system.f_type == XFS_SUPER_MAGIC ||
                          system.f_type == OVERLAYFS_SUPER_MAGIC);
      if (!local || fallocate(descriptor.value, 0, 0, extents_[store].size) != 0) {
        throw FileError(file.spec.path, EINVAL);
      }
    }
    transfer(pwrite, descriptor.value, file.spec.path, from, size, offset);
    descriptor.finish(file);
    return true;
  } catch (const FileError& error) {
    if (error.code != EINVAL) throw;
    file.refuses_direct = true;
  }
#endif
  return false;
}

void Stores::write_cached(int32_t store, int64_t offset, const char* from, int64_t size) {
  if (size == 0) return;
  File& file = *files_[store];
  Descriptor descriptor(*this, file, file.descriptor, O_WRONLY);
  transfer(pwrite, descriptor.value, file.spec.path, from, size, offset);
#ifdef __linux__
  // Start the disk now, so that the final fsync has little left to wait for.
  const int64_t before = file.written.fetch_add(size);
  if (before / kWriteBehindBytes != (before + size) / kWriteBehindBytes) {
    sync_file_range(descriptor.value, 0, offset, SYNC_FILE_RANGE_WRITE);
  }
#endif
  descriptor.finish(file);
}

}  // namespace ckpt
