#include "cpu/survey.h"

#include <deque>
#include <utility>

#include "cpu/reader.h"

namespace ckpt {

constexpr int64_t kTile = 2048;  // scores at a time

// Each thread calls its own copy of the visitor, with a job, its inputs, its span and some scratch.
template <class Visit>
void Survey::visit(bool rounds, Visit visitor) const {
  parallel_for(crew, Schedule(table, stores, true), [&] {
    return [&, reader = Reader(kernels), scratch = Scratch(), visitor](const Chunk& chunk) mutable {
      reader.next_chunk();
      for (int64_t j = chunk.first_job; j < chunk.last_job; ++j) {
        const Job& job = table.jobs[j];
        const auto uncast = rounds
                                ? reader.gather_uncast(table, stores, job, chunk.begin, chunk.end)
                                : std::nullopt;
        visitor(j, uncast ? *uncast : reader.gather(table, stores, job, chunk.begin, chunk.end),
                chunk, scratch);
      }
      return true;
    };
  });
}

template <class T>
static T* room_for(Scratch& scratch, int64_t count) {
  return reinterpret_cast<T*>(scratch.reserve(sizeof(T) * count));
}

static double* room_for_gram(Scratch& scratch, const Mix& mix) {
  return room_for<double>(scratch, mix.size * (kGramTile + kGramBand * kSumLanes));
}

void Survey::gram(bool relative, double* results) const {
  visit(true, [&](int64_t job, const Mix& mix, const Chunk& chunk, Scratch& scratch) {
    kernels.gram(mix, chunk.begin, chunk.end, relative, room_for_gram(scratch, mix),
                 results + job * mix.size * mix.size);
  });
}

void Survey::gram_by_row(int64_t length, bool relative, double* results) const {
  const auto visitor = [&](int64_t, const Mix& mix, const Chunk& chunk, Scratch& scratch) {
    for (int64_t row = chunk.begin; row < chunk.end; row += length) {
      kernels.gram(mix, row, row + length, relative, room_for_gram(scratch, mix),
                   results + (row - table.jobs->start) / length * mix.size * mix.size);
    }
  };
  visit(length % kSumLanes == 0, visitor);
}

void Survey::gram_by_column(int64_t length, bool relative, double* results) const {
  const auto visitor = [&](int64_t job, const Mix& mix, const Chunk& chunk, Scratch& scratch) {
    const int64_t size = length * mix.size * mix.size;
    std::fill_n(results + job * size, size, 0);
    kernels.gram_by_column(mix, chunk.begin, chunk.end, length, relative,
                           room_for_gram(scratch, mix), results + job * size);
  };
  visit(length % kSumLanes == 0, visitor);
}

void Survey::softmaxes(int64_t length, Softmaxes* results) const {
  const auto visitor = [&](int64_t, const Mix& mix, const Chunk& chunk, Scratch& scratch) {
    double* const room = room_for<double>(scratch, 2 * (length + kSumLanes));
    for (int64_t row = chunk.begin; row < chunk.end; row += length) {
      results[(row - table.jobs->start) / length] = kernels.softmaxes(mix, row, row + length, room);
    }
  };
  visit(length % kSumLanes == 0, visitor);
}

void Survey::summarize(Summary* results) const {
  visit(false, [&](int64_t job, const Mix& mix, const Chunk& chunk, Scratch&) {
    results[job] = kernels.summarize(mix, chunk.begin, chunk.end);
  });
}

void Survey::weigh(Masses* results) const {
  visit(true, [&](int64_t job, const Mix& mix, const Chunk& chunk, Scratch& scratch) {
    // Summed apart, since the results of adjacent jobs share lines of the cache.
    Masses* const masses = room_for<Masses>(scratch, mix.size);
    std::fill_n(masses, mix.size, Masses{});
    kernels.weigh(mix, chunk.begin, chunk.end, masses);
    std::copy_n(masses, mix.size, results + job * mix.size);
  });
}

namespace {

// One thread's counts for one histogram, added to the shared ones when it moves on.
class Tally {
 public:
  Tally(const Histograms& shared, std::mutex& lock)
      : bins(shared.width), shared_(shared), lock_(lock) {}
  Tally(const Tally&) = delete;
  ~Tally() { switch_to(-1); }

  void switch_to(int64_t slot) {
    if (slot != slot_ && slot_ >= 0) {
      const std::lock_guard<std::mutex> hold(lock_);
      Bin* total = shared_.bins + slot_ * shared_.width;
      for (Bin& bin : bins) {
        total->count += bin.count;
        total++->bits |= bin.bits;
        bin = {};
      }
      shared_.above[slot_] += std::exchange(above, 0);
    }
    slot_ = slot;
  }

  std::vector<Bin> bins;
  int64_t above = 0;

 private:
  const Histograms& shared_;
  std::mutex& lock_;
  int64_t slot_ = -1;
};

// One for each job of a group. A thread's copy starts with none.
struct Tallies : std::deque<Tally> {
  Tallies() = default;
  Tallies(const Tallies&) : std::deque<Tally>() {}
};

}  // namespace

void Survey::count(const Range* ranges, const Histograms& histograms) const {
  for (const Range* range = ranges; range < ranges + table.size; ++range) {
    const bool fits = range->slot >= 0 && range->slot < histograms.slots && range->low >= 0 &&
                      range->low <= range->high && range->high <= INT32_MAX && range->shift >= 0 &&
                      range->shift < 32 &&
                      (range->high - range->low) >> range->shift < histograms.width;
    if (!fits) throw std::out_of_range("a range does not fit its histogram");
  }
  std::mutex lock;
  visit(true, [&, tallies = Tallies()](int64_t job, const Mix& mix, const Chunk& chunk,
                                       Scratch&) mutable {
    const size_t place = job - chunk.first_job;
    if (place == tallies.size()) tallies.emplace_back(histograms, lock);
    Tally& tally = tallies[place];
    const Range& range = ranges[job];
    tally.switch_to(range.slot);
    const uint32_t low = uint32_t(range.low), high = uint32_t(range.high),
                   shift = uint32_t(range.shift);
    Bin* const bins = tally.bins.data();
    uint32_t inside[kTile + kMostLanes];
    for (int64_t at = chunk.begin; at < chunk.end; at += kTile) {
      const int64_t found =
          kernels.collect(mix, at, std::min(at + kTile, chunk.end), low, high, inside, tally.above);
      if (low == high) bins->count += found;
      for (int64_t i = 0; low < high && i < found; ++i) {
        const uint32_t offset = inside[i] - low;
        ++bins[offset >> shift].count, bins[offset >> shift].bits |= offset;
      }
    }
  });
}

void Survey::collect(const Range* ranges, const Pool& pool, Collected* results) const {
  std::atomic<int64_t> used{*pool.used};
  visit(true, [&](int64_t job, const Mix& mix, const Chunk& chunk, Scratch& scratch) {
    uint32_t* const inside = room_for<uint32_t>(scratch, chunk.end - chunk.begin + kMostLanes);
    Collected found{};
    found.count = kernels.collect(mix, chunk.begin, chunk.end, uint32_t(ranges[job].low),
                                  uint32_t(ranges[job].high), inside, found.above);
    found.first = used.fetch_add(found.count);
    if (found.first + found.count <= pool.size) {
      std::copy_n(inside, found.count, pool.scores + found.first);
    } else {
      found.first = -1;
    }
    results[job] = found;
  });
  *pool.used = used;
}

void Survey::locate(Cut* cuts) const {
  visit(true, [&](int64_t job, const Mix& mix, const Chunk& chunk, Scratch&) {
    Cut& cut = cuts[job];
    const uint32_t wanted = uint32_t(cut.magnitude);
    uint32_t scores[kTile + kMostLanes];
    for (int64_t at = chunk.begin, left = cut.index, above = 0; at < chunk.end; at += kTile) {
      const int64_t end = std::min(at + kTile, chunk.end);
      const int64_t ties = kernels.collect(mix, at, end, wanted, wanted, scores, above);
      if (left > ties) {
        left -= ties;
        continue;
      }
      kernels.scores(mix, at, end, scores);
      for (int64_t i = at; i < end && left > 0; ++i) {
        if (scores[i - at] == wanted && --left == 0) cut.index = i + 1;
      }
      break;
    }
  });
}

}  // namespace ckpt
