// What the parts of the `ckpt_fast._cpu` module share. It takes addresses and never includes torch,
// so one build serves every torch release.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/table.h"

namespace py = pybind11;

namespace ckpt {

template <class T>
using Array = py::array_t<T, py::array::c_style>;

// A table whose jobs stay inside it, with the arrays that hold it.
class OwnedTable {
 public:
  OwnedTable(Array<Job> jobs, Array<Operand> inputs, Array<double> weights, Array<Mask> masks)
      : table{jobs.data(), jobs.size(), inputs.data(), weights.data(),
              masks.size() == inputs.size() ? masks.data() : nullptr},
        owners_(py::make_tuple(jobs, inputs, weights, masks)) {
    for (const Job* job = table.jobs; job < table.jobs + table.size; ++job) {
      const bool fits = job->inputs >= 1 && job->inputs <= kMaxInputs && job->start >= 0 &&
                        job->count >= 0 && job->first_input >= 0 && job->first_weight >= 0 &&
                        job->first_input <= inputs.size() - job->inputs &&
                        job->first_weight <= weights.size() - job->inputs;
      if (!fits) throw std::out_of_range("a job reaches outside its table");
    }
  }

  const Table table;

 private:
  py::object owners_;
};

void bind_staging(py::module_& module);
void bind_watch(py::module_& module);

}  // namespace ckpt
