#include "cpu/survey.h"

#include <deque>
#include <utility>

#include "cpu/reader.h"

namespace ckpt {

template <class MakeVisitor>
void Survey::visit(bool whole_jobs, MakeVisitor make_visitor, bool rounds_pairs) const {
  parallel_for(crew, Schedule(table, stores, whole_jobs), [&] {
    return [&, reader = Reader(), visitor = make_visitor()](const Chunk& chunk) mutable {
      reader.next_chunk();
      for (int64_t j = chunk.first_job; j < chunk.last_job; ++j) {
        const Job& job = table.jobs[j];
        const auto uncast = rounds_pairs && job.inputs == 2
                                ? reader.gather_uncast(table, stores, job, chunk.begin, chunk.end)
                                : std::nullopt;
        visitor(j, uncast ? *uncast : reader.gather(table, stores, job, chunk.begin, chunk.end),
                chunk);
      }
      return true;
    };
  });
}

template <class Visit>
void Survey::for_each_tile(const Mix& mix, int64_t begin, int64_t end, Visit visit) const {
  constexpr int64_t kTile = kMassTile;
  alignas(64) uint32_t magnitudes[kTile];
  for (int64_t tile = begin; tile < end; tile += kTile) {
    const int size = int(std::min(kTile, end - tile));
    kernels.magnitudes(mix, tile, tile + size, magnitudes);
    visit(magnitudes, size, tile);
  }
}

void Survey::gram(bool relative, double* results) const {
  visit(
      true,
      [&] {
        return [&, scratch = Scratch()](int64_t job, const Mix& mix, const Chunk& chunk) mutable {
          const int64_t size = mix.size;
          char* room = scratch.reserve(8 * size * (kGramTile + kGramBand * kSumLanes));
          kernels.gram(mix, chunk.begin, chunk.end, relative, reinterpret_cast<double*>(room),
                       results + job * size * size);
        };
      },
      true);
}

void Survey::summarize(Summary* results) const {
  visit(true, [&] {
    return [&](int64_t job, const Mix& mix, const Chunk& chunk) {
      results[job] = kernels.summarize(mix, chunk.begin, chunk.end);
    };
  });
}

void Survey::weigh(Masses* results) const {
  visit(true, [&] {
    return [&](int64_t job, const Mix& mix, const Chunk& chunk) {
      Masses masses{};
      for_each_tile(mix, chunk.begin, chunk.end, [&](uint32_t* magnitudes, int size, int64_t at) {
        kernels.add_masses(magnitudes, size, mix.masks[1], at, masses);
      });
      results[job] = masses;
    };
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
  visit(false, [&] {
    return [&, tallies = std::deque<Tally>()](int64_t job, const Mix& mix,
                                              const Chunk& chunk) mutable {
      const size_t place = job - chunk.first_job;
      if (place == tallies.size()) tallies.emplace_back(histograms, lock);
      Tally& tally = tallies[place];
      const Range& range = ranges[job];
      tally.switch_to(range.slot);
      for_each_tile(mix, chunk.begin, chunk.end, [&](uint32_t* magnitudes, int size, int64_t) {
        tally.above += kernels.count(magnitudes, size, uint32_t(range.low), uint32_t(range.high),
                                     int(range.shift), tally.bins.data());
      });
    };
  });
}

void Survey::locate(Cut* cuts) const {
  visit(true, [&] {
    return [&](int64_t job, const Mix& mix, const Chunk& chunk) {
      Cut& cut = cuts[job];
      int64_t left = cut.index;
      for_each_tile(mix, chunk.begin, chunk.end, [&](uint32_t* magnitudes, int size, int64_t at) {
        for (int i = 0; i < size && left > 0; ++i) {
          if (magnitudes[i] == cut.magnitude && --left == 0) cut.index = at + i + 1;
        }
      });
    };
  });
}

}  // namespace ckpt
