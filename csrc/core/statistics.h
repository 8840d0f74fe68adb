// The results of the passes that measure, and the order of their sums, which is the same
// everywhere.
#pragma once

#include "core/table.h"

namespace ckpt {

// Element i goes to lane i % kSumLanes, and at the end the lanes are added in order, in fp64.
constexpr int kSumLanes = 32;
// The lanes of masses are fp32, and so are emptied into an fp64 total after this many elements.
constexpr int kMassTile = 1024;
// Callers cut a tensor into jobs of this length at most, and add up the jobs' results in order.
// Changing it changes the last bits of every statistic, and so of merges that use them.
constexpr int kStatisticsBlock = 1 << 16;
constexpr int kMaxBins = 4096;

// Of one delta: the sum of its magnitudes, and that of those which its mask keeps. For kVaried they
// are squared. For kShared it is the number that are kept, and of those that no other delta shares.
struct Masses {
  double whole, kept;
};

// Counts the magnitudes from `low` to `high` into histogram `slot`, 2^shift of them to a bin.
struct Range {
  int64_t slot, low, high, shift;
};

struct Bin {
  int64_t count;
  int64_t bits;  // the OR of the offsets counted, which shows when they are all one value
};

}  // namespace ckpt
