#include "cpu/run.h"

#include "cpu/memory.h"
#include "cpu/reader.h"

namespace ckpt {
namespace {

constexpr int64_t kLastLevelCache = 64 << 20;  // or near enough
constexpr int kMaxExtraWriters = 8;

class Worker {
 public:
  Worker(const Table& table, Stores& stores, const Kernels& kernels, bool outgrows_cache)
      : table_(table),
        stores_(stores),
        kernels_(kernels),
        outgrows_cache_(outgrows_cache),
        reader_(kernels) {}

  // Calls report(job, fault) for each fault, and gives up the chunk if that returns false.
  template <class Report>
  bool run(const Chunk& chunk, Report report) {
    reader_.next_chunk();
    if (chunk.end - chunk.begin > chunk.step) return run_together(chunk, report);
    // In a single step the jobs can take turns with one buffer, however many they are.
    for (int64_t j = chunk.first_job; j < chunk.last_job; ++j) {
      if (!run_together({j, j + 1, chunk.begin, chunk.end, chunk.step}, report)) return false;
    }
    return true;
  }

 private:
  template <class Report>
  bool run_together(const Chunk& chunk, Report report) {
    place_outputs(chunk);
    for (int64_t begin = chunk.begin; begin < chunk.end; begin += chunk.step) {
      const int64_t end = std::min(chunk.end, begin + chunk.step);
      if (begin > chunk.begin) reader_.next_chunk();
      for (int64_t j = chunk.first_job; j < chunk.last_job; ++j) {
        const Fault fault = mix(table_.jobs[j], outputs_[j - chunk.first_job], begin, end);
        if (fault != kNoFault && !report(j, fault)) return false;
      }
    }
    for (int64_t j = chunk.first_job; j < chunk.last_job; ++j) {
      const Operand& out = table_.jobs[j].out;
      if (!stores_.is_file(out)) continue;
      const int64_t size = item_size(out.dtype), skipped = chunk.begin * size;
      stores_.write(out.store, out.offset + skipped, outputs_[j - chunk.first_job] + skipped,
                    (chunk.end - chunk.begin) * size);
    }
    return true;
  }

  Fault mix(const Job& job, char* out, int64_t begin, int64_t end) {
    const int64_t size = item_size(job.out.dtype);
    const bool large = outgrows_cache_ && !is_buffered(job) && end - begin >= kPage;
    // New pages come zeroed, and so already in the cache.
    const bool bypass_cache = large && !populate(out + begin * size, (end - begin) * size);
    // Whatever that kernel gives up on is done again in two steps, which finds whose fault it is.
    // So it must not have written over an input.
    if (auto uncast = reader_.gather_uncast(table_, stores_, job, begin, end);
        uncast && !is_in_place(job)) {
      uncast->out = out;
      if (kernels_.mix_rounding(*uncast, begin, end, bypass_cache)) return kNoFault;
    }
    Mix mix = reader_.gather(table_, stores_, job, begin, end);
    mix.out = out;
    return kernels_.mix(mix, begin, end, bypass_cache);
  }

  bool is_in_place(const Job& job) const {
    const Operand* inputs = table_.inputs + job.first_input;
    return !is_buffered(job) && std::any_of(inputs, inputs + job.inputs, [&](const Operand& input) {
      return input.store >= 0 && stores_.address(input) == stores_.address(job.out);
    });
  }

  bool is_buffered(const Job& job) const { return job.out.store < 0 || stores_.is_file(job.out); }

  // A buffer lies within its page as its bytes will in the file, as direct writes require.
  void place_outputs(const Chunk& chunk) {
    const Job *first = table_.jobs + chunk.first_job, *last = table_.jobs + chunk.last_job;
    const auto room = [&](const Job& job) {
      return ((chunk.end - chunk.begin) * item_size(job.out.dtype) / kPage + 2) * kPage;
    };
    int64_t total = 0;
    for (const Job* job = first; job < last; ++job) total += is_buffered(*job) ? room(*job) : 0;
    char* next = buffer_.reserve(total);
    outputs_.clear();
    for (const Job* job = first; job < last; ++job) {
      if (!is_buffered(*job)) {
        outputs_.push_back(stores_.address(job->out));
        continue;
      }
      const int64_t skipped = chunk.begin * item_size(job->out.dtype);
      outputs_.push_back(rebased(next + ((job->out.offset + skipped) & (kPage - 1)), skipped));
      next += room(*job);
    }
  }

  const Table& table_;
  Stores& stores_;
  const Kernels& kernels_;
  const bool outgrows_cache_;
  Reader reader_;
  Scratch buffer_;
  std::vector<char*> outputs_;
};

}  // namespace

void run(const Table& table, Stores& stores, const Schedule& schedule, const Kernels& kernels,
         Crew crew, bool strict, Fault* faults) {
  std::fill_n(faults, table.size, kNoFault);
  std::mutex faults_lock;
  const auto report = [&](int64_t job, Fault fault) {
    const std::lock_guard<std::mutex> hold(faults_lock);
    faults[job] = earlier(faults[job], fault);
    return !strict && table.jobs[job].op != kEqual;
  };
  // A thread that waits for the disk leaves its core to another.
  if (schedule.writes_files()) crew.threads += std::min(crew.threads, kMaxExtraWriters);
  parallel_for(crew, schedule, [&] {
    Worker worker(table, stores, kernels, schedule.bytes() > kLastLevelCache);
    return [&, worker = std::move(worker)](const Chunk& chunk) mutable {
      return worker.run(chunk, report);
    };
  });
  stores.close_files();
}

}  // namespace ckpt
