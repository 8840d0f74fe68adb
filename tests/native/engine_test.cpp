// Checks that every instruction set gives the bytes of the one-element code, and prints a digest of
// all the results, for comparison between processors. An argument names the set expected to be
// best.
#include <cmath>
#include <deque>

#include "cases.h"
#include "core/ops.h"
#include "cpu/spline.h"
#include "cpu/survey.h"

using namespace ckpt;

namespace {

class Digest {
 public:
  template <class T>
  void add(const std::vector<T>& values) {
    const auto* bytes = reinterpret_cast<const unsigned char*>(values.data());
    for (size_t i = 0; i < values.size() * sizeof(T); ++i)
      value = (value ^ bytes[i]) * 0x100000001b3;
  }
  unsigned long long value = 0xcbf29ce484222325;
};

Fault mix_one_by_one(const Mix& mix, int64_t begin, int64_t end) {
  Fault fault = kNoFault;
  for (int64_t i = begin; i < end; ++i) {
    const int size = item_size(mix.out_dtype);
    if (mix.copies) {
      memcpy(mix.out + i * size, mix.inputs[mix.lead].data + i * size, size);
    } else {
      fault = earlier(fault, with_form(mix.form, [&](auto tag) {
                        constexpr Form F = decltype(tag)::kForm;
                        return mix.wide ? mix_element<double, F>(mix, i)
                                        : mix_element<float, F>(mix, i);
                      }));
    }
  }
  return fault;
}

const Kernels* streamed;

void test_mixing(Digest& digest) {
  Kernels one_by_one{}, bypassing{};
  one_by_one.mix = [](const Mix& mix, int64_t begin, int64_t end, bool) {
    return mix_one_by_one(mix, begin, end);
  };
  bypassing.mix = [](const Mix& mix, int64_t begin, int64_t end, bool) {
    return streamed->mix(mix, begin, end, true);
  };
  one_by_one.multiply = bypassing.multiply = [](const Product& product, int32_t dtype,
                                                int64_t begin, int64_t end, char* out) {
    for (int64_t i = 0, first = begin * product.columns; i < (end - begin) * product.columns; ++i) {
      if (dtype == kF64) reinterpret_cast<double*>(out)[i] = element_of<double>(product, first + i);
      if (dtype == kF32) reinterpret_cast<float*>(out)[i] = element_of<float>(product, first + i);
    }
  };
  int faulty = 0;
  for (uint32_t seed = 0; seed < 500; ++seed) {
    Case fresh(seed);
    if (seed % 4 == 0) fresh.add_products();
    Case expected = fresh;
    const std::vector<Fault> faults = expected.run_on_cpu(one_by_one, 1);
    faulty += faults[0] != kNoFault;
    for (const Isa& isa : supported_isas()) {
      streamed = isa.kernels;
      Case actual = fresh;
      CHECK(actual.run_on_cpu(seed % 2 ? bypassing : *isa.kernels, 3) == faults);
      CHECK(actual.stores == expected.stores);
    }
    digest.add(faults);
    for (const Job& job : expected.jobs) digest.add(expected.stores[job.out.store]);
  }
  CHECK(faulty > 20 && faulty < 480);
}

// Every statistic of the first job of a case that has two float inputs.
unsigned long long measure(Case data, const Kernels& kernels) {
  data.jobs.resize(1);
  Job& job = data.jobs[0];
  if (is_exact(job.op) || job.inputs < 2 || job.count == 0) return 0;
  if (!has_masks(job.op) || job.op == kByLine) job.op = kDeltas;
  job.role = kWeight;
  job.out = {0, -1, kF32};
  data.weights.assign(data.weights.size(), 1);
  const std::vector<Extent> extents = data.extents();
  Stores stores(extents.data(), extents.size(), {});
  const Table table = data.table();
  const Crew crew{2, nullptr};
  const Survey survey{table, stores, kernels, crew};

  std::vector<double> sums(job.inputs * job.inputs);
  survey.gram(job.count % 2, sums.data());
  std::vector<Masses> masses(job.inputs);
  survey.weigh(masses.data());
  for (const Masses& own : masses) sums.insert(sums.end(), {own.whole, own.kept});
  std::vector<Bin> bins(256);
  std::vector<int64_t> above(1);
  const Range range{0, 0x3e000000, 0x3fffffff, 17};
  survey.count(&range, {bins.data(), above.data(), 1, 256});
  std::vector<Cut> cuts{{0x3f000000, 2}};
  survey.locate(cuts.data());
  std::vector<uint32_t> pool(job.count);
  int64_t used = 0;
  Collected found;
  survey.collect(&range, {pool.data(), job.count, &used}, &found);
  CHECK(found.above == above[0] && used == found.count);
  for (const Bin& bin : bins) used -= bin.count;
  CHECK(used == 0);

  const int64_t row = std::min<int64_t>(job.count, 100), rows = job.count / row,
                pairs = job.inputs * job.inputs;
  std::vector<double> by_row(rows * pairs), by_column(row * pairs);
  std::vector<Softmaxes> softmaxes(rows);
  job.count = rows * row;
  survey.gram_by_row(row, rows % 2, by_row.data());
  survey.gram_by_column(row, rows % 2, by_column.data());
  survey.softmaxes(row, softmaxes.data());
  for (const auto* own : {&by_row, &by_column}) sums.insert(sums.end(), own->begin(), own->end());
  // The last bit of the library's logarithm may vary. These stay floats, since GCC 12 drops a cast
  // to float and back when it vectorizes one.
  std::vector<float> logarithms;
  for (const auto& own : softmaxes) {
    sums.push_back(own.delta);
    for (const double value : {own.base, own.model})
      logarithms.push_back(std::isnan(value) ? -1 : value);
  }
  job.inputs = 1;
  Summary summary;
  survey.summarize(&summary);
  CHECK(summary.nans + summary.finite <= job.count);
  sums.insert(sums.end(), {summary.min + 0.0, summary.max + 0.0, summary.sum, summary.squares,
                           double(summary.nans), double(summary.finite)});
  for (double& sum : sums) sum = std::isnan(sum) ? -1 : sum;

  Digest digest;
  digest.add(sums);
  digest.add(logarithms);
  digest.add(bins);
  digest.add(above);
  digest.add(cuts);
  return digest.value;
}

void test_measuring(Digest& digest) {
  for (uint32_t seed = 0; seed < 150; ++seed) {
    const Case data(seed);
    const auto expected = measure(data, kPortableKernels);
    for (const Isa& isa : supported_isas()) CHECK(measure(data, *isa.kernels) == expected);
    digest.add(std::vector{expected});
  }
}

// Reads each float input of a case through a cast to 16 bits, in one job or two, and compares that
// with casting the inputs beforehand.
void test_derived_stores() {
  for (uint32_t seed = 0; seed < 200; ++seed) {
    Case casting(seed);
    casting.jobs.resize(1);
    if (is_exact(casting.jobs[0].op)) continue;
    if (seed % 4) casting.jobs[0].count -= casting.jobs[0].count % kRoundingBlock;
    Case outer = casting;
    const Job job = casting.jobs[0];
    const int32_t dtype = seed % 3 ? kF16 : kBF16;
    const auto first = int32_t(casting.stores.size());
    casting.jobs.clear(), casting.weights = {1};
    for (int k = 0; k < job.inputs; ++k) {
      if (outer.weights[job.first_weight + k] == 0) continue;
      const Operand out{0, int32_t(casting.stores.size()), dtype};
      const int64_t cut = seed % 5 ? job.count : job.count / 3;
      casting.stores.emplace_back(2 * outer.masks[0].size);
      casting.jobs.push_back({out, job.start, cut, job.first_input + k, 0, 1, kSum, kWeight, k});
      casting.jobs.push_back(casting.jobs.back());
      casting.jobs.back().start += cut, casting.jobs.back().count = job.count - cut;
      outer.inputs[job.first_input + k] = out;
    }
    outer.stores = casting.stores;
    Case expected = outer;
    casting.run_on_cpu(kPortableKernels, 1);
    expected.stores = casting.stores;
    const std::vector<Fault> faults = expected.run_on_cpu(kPortableKernels, 1);

    for (const Isa& isa : supported_isas()) {
      Case actual = outer;
      const std::vector<Extent> extents = actual.extents();
      std::deque<Stores> inner;
      Stores stores(extents.data(), extents.size(), {});
      for (size_t j = 0; j < casting.jobs.size(); j += 2) {
        Table table = casting.table();
        table.jobs += j, table.size = 2;
        inner.emplace_back(extents.data(), extents.size(), std::vector<FileSpec>{});
        stores.derive(first + int32_t(j / 2), {table, &inner.back(), [](auto...) {}});
      }
      std::vector<Fault> found(1);
      run(actual.table(), stores, Schedule(actual.table(), stores), *isa.kernels,
          {3, nullptr, 1 << 18}, false, found.data());
      CHECK(found == faults);
      CHECK(actual.stores[job.out.store] == expected.stores[job.out.store]);
    }
  }
}

void test_splines(Digest& digest) {
  const std::vector<double> at{0, 0.1, 0.35, 0.4, 0.7, 0.9, 1};
  for (int order = 0; order < 7; ++order) {
    const FittedSpline spline(at, order);
    for (int step = -5; step < 30; ++step) {
      const double t = step / 23.0;
      const std::vector<double> weights = spline.weights(t);
      double total = 0, line = 0;
      for (size_t k = 0; k < at.size(); ++k) total += weights[k], line += weights[k] * at[k];
      CHECK(std::fabs(total - 1) < 1e-12);
      CHECK(order == 0 || std::fabs(line - t) < 1e-10);
      digest.add(weights);
    }
  }
}

void test_a_job_outside_its_store_is_refused() {
  Case data(1);
  data.jobs[0].count += 1;
  try {
    data.run_on_cpu(kPortableKernels, 1);
    CHECK(false);
  } catch (const std::out_of_range&) {
  }
}

}  // namespace

int main(int argc, char** argv) {
  CHECK(argc < 2 || std::string(argv[1]) == supported_isas()[0].name);
  Digest digest;
  test_mixing(digest);
  test_measuring(digest);
  test_derived_stores();
  test_splines(digest);
  test_a_job_outside_its_store_is_refused();
  printf("%016llx\n", digest.value);
}
