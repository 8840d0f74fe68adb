// Holds the GPU kernels' bodies to the CPU engine, bit for bit. UBSan checks their wide accesses
// for alignment, which a GPU insists on.
#include <cmath>

#include "cases.h"
#include "cpu/gpu_table.h"
#include "cpu/survey.h"

using namespace ckpt;

extern "C" void emulate_launch(const char* record);

namespace {

template <class T>
uint64_t address_of(const std::vector<T>& values) {
  return reinterpret_cast<uintptr_t>(values.data());
}

// `adjust` fills in what Python would add to each launch.
template <class Adjust>
std::vector<Fault> run_emulated(Case& data, const FittedSpline* curve, std::optional<Kernel> survey,
                                Adjust adjust) {
  const std::vector<Extent> extents = data.extents();
  const Stores stores(extents.data(), extents.size(), {});
  const GpuTable table(data.table(), stores, curve, survey);
  // The table is written in one place and read in another, as it is for a GPU.
  std::vector<char> device(table.size());
  std::vector<Launch> launches;
  {
    std::vector<char> host(table.size());
    launches = table.write(host.data(), address_of(device), stores);
    std::copy(host.begin(), host.end(), device.begin());
  }
  for (Launch& launch : launches) {
    adjust(launch);
    emulate_launch(reinterpret_cast<const char*>(&launch));
  }
  const auto* faults = reinterpret_cast<const Fault*>(device.data() + table.faults_offset());
  return {faults, faults + data.jobs.size() + 1};
}

std::vector<Fault> mix_emulated(Case& data, const FittedSpline* curve, const float* t) {
  return run_emulated(data, curve, std::nullopt, [&](Launch& launch) {
    launch.t_address = reinterpret_cast<uintptr_t>(t), launch.t_dtype = kF32;
  });
}

void check_against_the_cpu(Case expected, Case actual, const FittedSpline* curve = nullptr,
                           const float* t = nullptr) {
  std::vector<Fault> faults = expected.run_on_cpu(*supported_isas()[0].kernels, 2);
  faults.push_back(kNoFault);
  CHECK(mix_emulated(actual, curve, t) == faults);
  CHECK(actual.stores == expected.stores);
}

void test_spline_on_the_device(const Case& fresh, uint32_t seed) {
  const Job& job = fresh.jobs[0];
  if (job.inputs < 2 || (job.op != kSum && job.op != kPick)) return;
  std::vector<double> at{0, 0.3, 0.6, 0.7, 0.8, 0.9, 1, 1.1};
  at.resize(job.inputs);
  const FittedSpline spline(at, seed % job.inputs);

  // In fp32, and so a little past the last anchor for every fourth seed.
  float t = float(at.back() * (seed % 4 + 1) / 4);
  Case expected = fresh;
  const std::vector<double> weights = spline.weights(from_f32(spline.view(), t));
  CHECK(seed % 4 != 3 || weights.back() == 1);
  std::copy(weights.begin(), weights.end(), expected.weights.begin());
  check_against_the_cpu(expected, fresh, &spline, &t);

  for (const float outside : {-0.01f, 1.2f, NAN}) {
    t = outside;
    Case untouched = fresh;
    CHECK(mix_emulated(untouched, &spline, &t).back() != kNoFault);
    CHECK(untouched.stores == fresh.stores);
  }
}

void test_unequal_bytes_give_the_same_fault(Case data) {
  data.jobs.resize(1);
  const Job& job = data.jobs[0];
  if (job.op != kEqual || job.count == 0 || job.count > 1000) return;
  data.stores[0][data.inputs[0].offset + job.start + job.count / 2] ^= 1;
  check_against_the_cpu(data, data);
}

// Processors disagree on the bits of a computed NaN.
bool same_numbers(const double* a, const double* b, size_t count) {
  return std::equal(a, a + count, b, [](double x, double y) {
    return memcmp(&x, &y, sizeof x) == 0 || (std::isnan(x) && std::isnan(y));
  });
}

void test_statistics(Case data) {
  data.jobs.resize(1);
  Job& job = data.jobs[0];
  if (is_exact(job.op) || job.inputs < 2 || job.count == 0) return;
  if (!has_masks(job.op) || job.op == kByLine) job.op = kDeltas;
  job.role = kWeight, job.out = {0, -1, kF32};
  data.weights.assign(data.weights.size(), 1);
  const std::vector<Extent> extents = data.extents();
  Stores stores(extents.data(), extents.size(), {});
  const Table table = data.table();
  const Crew crew{2, nullptr};
  const Survey survey{table, stores, *supported_isas()[0].kernels, crew};
  const int inputs = job.inputs, relative = job.count % 2;
  job.count = std::min<int64_t>(job.count, kStatisticsBlock - relative);

  const std::vector<Range> ranges{{0, 0x3e000000, 0x3fffffff, 17}};
  std::vector<Bin> bins(256), own_bins(256);
  std::vector<int64_t> above(1), own_above(1);
  survey.count(ranges.data(), {bins.data(), above.data(), 1, 256});
  run_emulated(data, nullptr, Kernel::count, [&](Launch& launch) {
    launch.ranges = address_of(ranges), launch.results = address_of(own_bins);
    launch.above = address_of(own_above), launch.width = 256;
  });
  CHECK(memcmp(bins.data(), own_bins.data(), 256 * sizeof(Bin)) == 0 && above == own_above);

  const auto measure = [&](Kernel kernel, auto& results) {
    run_emulated(data, nullptr, kernel, [&](Launch& launch) {
      launch.results = address_of(results), launch.relative = relative;
    });
  };
  std::vector<Cut> cuts{{0x3f000000, 1 + job.count / 100}}, own_cuts = cuts;
  survey.locate(cuts.data());
  measure(Kernel::locate, own_cuts);
  CHECK(cuts[0].index == own_cuts[0].index);

  std::vector<double> masses(2 * inputs), own = masses;
  survey.weigh(reinterpret_cast<Masses*>(masses.data()));
  measure(Kernel::weigh, own);
  CHECK(same_numbers(masses.data(), own.data(), own.size()));

  std::vector<double> sums(inputs * inputs), own_sums = sums;
  survey.gram(relative, sums.data());
  measure(Kernel::gram, own_sums);
  CHECK(same_numbers(sums.data(), own_sums.data(), sums.size()));
}

}  // namespace

int main() {
  for (uint32_t seed = 0; seed < 600; ++seed) {
    const Case fresh(seed);
    check_against_the_cpu(fresh, fresh);
    test_statistics(fresh);
    test_spline_on_the_device(fresh, seed);
    test_unequal_bytes_give_the_same_fault(fresh);
    Case multiplying = fresh;
    multiplying.add_products();
    check_against_the_cpu(multiplying, multiplying);
  }
}
