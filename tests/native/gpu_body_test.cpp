// Holds the GPU kernel's body to the CPU engine, bit for bit. UBSan checks its wide accesses for
// alignment, which a GPU insists on.
#include <cmath>

#include "cases.h"
#include "core/launch.h"
#include "cpu/spline.h"

using namespace ckpt;

extern "C" void emulate_launch(const Launch* launch);

namespace {

template <class T>
uint64_t address_of(const std::vector<T>& values) {
  return reinterpret_cast<uintptr_t>(values.data());
}

std::vector<Fault> run_emulated(Case& data, Launch launch) {
  const auto address = [&](const Operand& at) { return data.stores[at.store].data() + at.offset; };
  std::vector<Tensor> inputs;
  for (const Operand& input : data.inputs) {
    inputs.push_back({address(input), input.dtype});
    launch.general |= input.dtype == kF64;
  }
  std::vector<Job> jobs = data.jobs;
  std::vector<BlockTask> tasks;
  for (size_t j = 0; j < jobs.size(); ++j) {
    jobs[j].out.offset = reinterpret_cast<intptr_t>(address(jobs[j].out));
    launch.general |= is_sparse(jobs[j].op) || jobs[j].out.dtype == kF64;
    for (int64_t chunk = 0; chunk * kBlockElements < jobs[j].count; ++chunk) {
      tasks.push_back({int32_t(j), int32_t(chunk)});
    }
  }
  std::vector<Fault> faults(jobs.size() + 1, kNoFault);
  launch.jobs = address_of(jobs), launch.inputs = address_of(inputs);
  launch.weights = address_of(data.weights), launch.masks = address_of(data.masks);
  launch.tasks = address_of(tasks), launch.faults = address_of(faults);
  launch.job_count = jobs.size(), launch.blocks = tasks.size();
  emulate_launch(&launch);
  return faults;
}

void check_against_the_cpu(Case expected, Case actual, const Launch& launch) {
  std::vector<Fault> faults = expected.run_on_cpu(*supported_isas()[0].kernels, 2);
  faults.push_back(kNoFault);
  CHECK(run_emulated(actual, launch) == faults);
  CHECK(actual.stores == expected.stores);
}

void test_spline_on_the_device(const Case& fresh, uint32_t seed) {
  const Job& job = fresh.jobs[0];
  if (job.inputs < 2 || (job.op != kSum && job.op != kPick)) return;
  std::vector<double> at{0, 0.3, 0.6, 0.7, 1.1};
  at.resize(job.inputs);
  const FittedSpline spline(at, seed % job.inputs);
  std::vector<double> packed = at;
  packed.insert(packed.end(), spline.knots.begin(), spline.knots.end());
  packed.insert(packed.end(), spline.inverse.begin(), spline.inverse.end());
  Launch launch{};
  launch.anchors = job.inputs, launch.order = spline.order, launch.spline = address_of(packed);

  // In fp32, and so a little past the last anchor for every fourth seed.
  float t = float(at.back() * (seed % 4 + 1) / 4);
  launch.t_address = reinterpret_cast<uintptr_t>(&t), launch.t_dtype = kF32;
  Case expected = fresh;
  const std::vector<double> weights = spline.weights(from_f32(spline.view(), t));
  CHECK(seed % 4 != 3 || weights.back() == 1);
  std::copy(weights.begin(), weights.end(), expected.weights.begin());
  check_against_the_cpu(expected, fresh, launch);

  for (const float outside : {-0.01f, 1.2f, NAN}) {
    t = outside;
    Case untouched = fresh;
    CHECK(run_emulated(untouched, launch).back() != kNoFault || job.count == 0);
    CHECK(untouched.stores == fresh.stores);
  }
}

void test_unequal_bytes_give_the_same_fault(Case data) {
  data.jobs.resize(1);
  const Job& job = data.jobs[0];
  if (job.op != kEqual || job.count == 0 || job.count > 1000) return;
  data.stores[0][data.inputs[0].offset + job.start + job.count / 2] ^= 1;
  check_against_the_cpu(data, data, {});
}

}  // namespace

int main() {
  for (uint32_t seed = 0; seed < 600; ++seed) {
    const Case fresh(seed);
    check_against_the_cpu(fresh, fresh, {});
    test_spline_on_the_device(fresh, seed);
    test_unequal_bytes_give_the_same_fault(fresh);
  }
}
