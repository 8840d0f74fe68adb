// The `ckpt_fast._cpu` module: passes over a table, splines and memory.
#include "cpu/bindings.h"

#include <optional>

#include "cpu/memory.h"
#include "cpu/run.h"
#include "cpu/spline.h"
#include "cpu/survey.h"

using namespace pybind11::literals;

namespace ckpt {
namespace {

// Everything that one pass over a job table needs, checked and ready to use without the GIL.
class Pass {
 public:
  Pass(const OwnedTable& owned, Array<Extent> extents,
       const std::vector<std::tuple<int32_t, std::string, bool>>& files, const std::string& isa,
       int threads, std::optional<py::function> progress)
      : table(owned.table),
        stores(extents.data(), extents.size(), specs(files)),
        kernels(kernels_for(isa)),
        owned_(owned),
        extents_(extents),
        progress_(std::move(progress)) {
    crew.threads = threads;
    crew.poll = [this](double done) {
      const py::gil_scoped_acquire gil;
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
      if (progress_) (*progress_)(done);
    };
  }

  // That of a survey's jobs, which all have as many inputs.
  py::ssize_t width() const { return table.size ? table.jobs->inputs : 0; }

  // Of a survey whose jobs are whole rows, one after another.
  py::ssize_t rows(int64_t length) const {
    int64_t total = 0;
    for (const Job* job = table.jobs; job < table.jobs + table.size; total += job++->count) {
      if (length < 1 || job->count % length != 0 || job->start != table.jobs->start + total) {
        throw std::invalid_argument("the jobs are not a run of whole rows");
      }
    }
    return total / std::max<int64_t>(length, 1);
  }

  // Runs one of Survey's passes, which needs `least` inputs or more.
  template <class Method, class... Arguments>
  void survey(int least, Method method, const Arguments&... arguments) {
    for (const Job* job = table.jobs; job < table.jobs + table.size; ++job) {
      const double* weights = table.weights + job->first_weight;
      if (is_exact(job->op) || job->inputs != width() || job->inputs < least || job->count == 0 ||
          std::count(weights, weights + job->inputs, 0.0) > 0) {
        throw std::invalid_argument("a job does not suit this survey");
      }
    }
    const py::gil_scoped_release released;
    (Survey{table, stores, kernels, crew}.*method)(arguments...);
  }

  // Makes a store the outputs of another pass. `report` is told of a job and its fault, and raises.
  void derive(int32_t store, py::object inner, bool strict, py::function report) {
    Pass& pass = inner.cast<Pass&>();
    const auto tell = [strict, report, jobs = pass.table.jobs](int64_t job, Fault fault) {
      if (!strict && jobs[job].op != kEqual) return;
      const py::gil_scoped_acquire gil;
      report(job, fault);
    };
    stores.derive(store, {pass.table, &pass.stores, tell});
    inner_passes_.push_back(std::move(inner));
  }

  // Made once, so that a slider can change the weights and mix again.
  const Schedule& schedule() { return schedule_ ? *schedule_ : schedule_.emplace(table, stores); }

  const Table table;
  Stores stores;
  const Kernels& kernels;
  Crew crew;

 private:
  template <class Files>
  static std::vector<FileSpec> specs(const Files& files) {
    std::vector<FileSpec> result;
    for (const auto& [store, path, writable] : files) result.push_back({store, path, writable});
    return result;
  }

  OwnedTable owned_;
  py::object extents_;
  std::vector<py::object> inner_passes_;
  std::optional<Schedule> schedule_;
  std::optional<py::function> progress_;
};

Array<Fault> mix(Pass& pass, bool strict) {
  Array<Fault> faults(pass.table.size);
  Fault* first = faults.mutable_data();
  {
    const py::gil_scoped_release released;
    run(pass.table, pass.stores, pass.schedule(), pass.kernels, pass.crew, strict, first);
  }
  return faults;
}

Array<double> gram(Pass& pass, bool relative) {
  Array<double> results({py::ssize_t(pass.table.size), pass.width(), pass.width()});
  pass.survey(1, &Survey::gram, relative, results.mutable_data());
  return results;
}

Array<double> gram_by_row(Pass& pass, int64_t length, bool relative) {
  Array<double> results({pass.rows(length), pass.width(), pass.width()});
  pass.survey(1, &Survey::gram_by_row, length, relative, results.mutable_data());
  return results;
}

Array<double> gram_by_column(Pass& pass, int64_t length, bool relative) {
  const py::ssize_t jobs = pass.rows(length) ? pass.table.size : 0;
  Array<double> results({jobs, pass.width(), pass.width(), py::ssize_t(length)});
  pass.survey(1, &Survey::gram_by_column, length, relative, results.mutable_data());
  return results;
}

Array<Softmaxes> softmaxes(Pass& pass, int64_t length) {
  Array<Softmaxes> results(pass.rows(length));
  pass.survey(2, &Survey::softmaxes, length, results.mutable_data());
  return results;
}

Array<Summary> summarize(Pass& pass) {
  Array<Summary> results(pass.table.size);
  pass.survey(1, &Survey::summarize, results.mutable_data());
  return results;
}

Array<Masses> weigh(Pass& pass) {
  if (!pass.table.masks) throw std::invalid_argument("weighing needs masks");
  Array<Masses> results({py::ssize_t(pass.table.size), pass.width()});
  pass.survey(2, &Survey::weigh, results.mutable_data());
  return results;
}

void count(Pass& pass, Array<Range> ranges, Array<Bin> bins, Array<int64_t> above) {
  if (ranges.size() != pass.table.size || bins.shape(0) != above.size()) {
    throw std::invalid_argument("the ranges or histograms do not match the jobs");
  }
  const Histograms histograms{bins.mutable_data(), above.mutable_data(), above.size(),
                              bins.shape(1)};
  pass.survey(1, &Survey::count, ranges.data(), histograms);
}

Array<Collected> collect(Pass& pass, Array<Range> ranges, Array<uint32_t> pool,
                         Array<int64_t> used) {
  if (ranges.size() != pass.table.size || used.size() != 1 || *used.data() < 0) {
    throw std::invalid_argument("the ranges or the pool do not match the jobs");
  }
  Array<Collected> results(pass.table.size);
  pass.survey(2, &Survey::collect, ranges.data(),
              Pool{pool.mutable_data(), pool.size(), used.mutable_data()}, results.mutable_data());
  return results;
}

Array<Cut> locate(Pass& pass, Array<Cut> wanted) {
  if (wanted.size() != pass.table.size) throw std::invalid_argument("each job needs a cut");
  Array<Cut> cuts(wanted.size(), wanted.data());
  pass.survey(2, &Survey::locate, cuts.mutable_data());
  return cuts;
}

void translate(std::exception_ptr error) {
  try {
    if (error) std::rethrow_exception(error);
  } catch (const FileError& failure) {
    errno = failure.code;
    if (failure.code != 0) {
      PyErr_SetFromErrnoWithFilename(PyExc_OSError, failure.what());
    } else {
      PyErr_SetObject(PyExc_EOFError, py::bytes(failure.what()).ptr());
    }
  } catch (const std::system_error& failure) {
    errno = failure.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
  }
}

void bind_table(py::module_& module) {
  PYBIND11_NUMPY_DTYPE(Operand, offset, store, dtype);
  PYBIND11_NUMPY_DTYPE(Job, out, start, count, first_input, first_weight, inputs, op, role, group);
  PYBIND11_NUMPY_DTYPE(Extent, address, size, columns, rank, dtype);
  PYBIND11_NUMPY_DTYPE(Cut, magnitude, index);
  PYBIND11_NUMPY_DTYPE(Mask, keep, drop, key, drop_below, scale, row, size, duels, by_column,
                       duel_below, factors);
  PYBIND11_NUMPY_DTYPE(Softmaxes, base, model, delta);
  PYBIND11_NUMPY_DTYPE(Collected, first, count, above);
  PYBIND11_NUMPY_DTYPE(Summary, min, max, sum, squares, nans, finite);
  PYBIND11_NUMPY_DTYPE(Masses, whole, kept);
  PYBIND11_NUMPY_DTYPE(Range, slot, low, high, shift);
  PYBIND11_NUMPY_DTYPE(Bin, count, bits);
  module.attr("MASSES") = py::dtype::of<Masses>();
  module.attr("COLLECTED") = py::dtype::of<Collected>();
  module.attr("CUT") = py::dtype::of<Cut>();
  module.attr("MASK") = py::dtype::of<Mask>();
  module.attr("SUMMARY") = py::dtype::of<Summary>();
  module.attr("RANGE") = py::dtype::of<Range>();
  module.attr("BIN") = py::dtype::of<Bin>();
  module.attr("OPERAND") = py::dtype::of<Operand>();
  module.attr("JOB") = py::dtype::of<Job>();
  module.attr("EXTENT") = py::dtype::of<Extent>();
  const std::pair<const char*, int> constants[] = {
      {"F64", kF64},
      {"F32", kF32},
      {"BF16", kBF16},
      {"F16", kF16},
      {"E4M3", kE4M3},
      {"E5M2", kE5M2},
      {"BYTES", kBytes},
      {"SUM", kSum},
      {"EQUAL", kEqual},
      {"PICK", kPick},
      {"DELTAS", kDeltas},
      {"ELECTED_SUM", kElectedSum},
      {"ELECTED_MEAN", kElectedMean},
      {"BY_LINE", kByLine},
      {"CLAMPED", kClamped},
      {"VARIED", kVaried},
      {"SHARED", kShared},
      {"LONGEST_DUEL_ROW", kLongestDuelRow},
      {"NON_FINITE_INPUT", kNonFiniteInput},
      {"OVERFLOW", kOverflow},
      {"UNEQUAL", kUnequal},
      {"NEGATIVE", kNegative},
      {"WEIGHT", kWeight},
      {"VARIANCE", kVariance},
      {"PICKED", kPicked},
      {"FAULT_INPUT_SHIFT", kFaultInputShift},
      {"FAULT_ELEMENT_SHIFT", kFaultElementShift},
      {"STATISTICS_BLOCK", kStatisticsBlock},
      {"PANEL", kPanel},
      {"RANK_MULTIPLE", kRankMultiple},
      {"COLUMN_MULTIPLE", kColumnMultiple},
      {"MAX_BINS", kMaxBins},
      {"MAX_INPUTS", kMaxInputs},
  };
  for (const auto& [name, value] : constants) module.attr(name) = value;
  module.attr("NO_FAULT") = kNoFault;
  py::class_<OwnedTable>(module, "Table")
      .def(py::init<Array<Job>, Array<Operand>, Array<double>, Array<Mask>>());
}

void bind_passes(py::module_& module) {
  module.def("isas", [] {
    std::vector<std::string> names;
    for (const Isa& isa : supported_isas()) names.emplace_back(isa.name);
    return names;
  });
  py::class_<Pass>(module, "Pass")
      .def(py::init<const OwnedTable&, Array<Extent>,
                    const std::vector<std::tuple<int32_t, std::string, bool>>&, const std::string&,
                    int, std::optional<py::function>>())
      .def("derive", &Pass::derive, "store"_a, "inner"_a, "strict"_a, "report"_a)
      .def("make_schedule", [](Pass& self) { self.schedule(); })
      .def_property("threads", nullptr, [](Pass& self, int count) { self.crew.threads = count; })
      .def("mix", &mix, "strict"_a)
      .def("gram", &gram, "relative"_a)
      .def("gram_by_row", &gram_by_row, "length"_a, "relative"_a)
      .def("gram_by_column", &gram_by_column, "length"_a, "relative"_a)
      .def("softmaxes", &softmaxes, "length"_a)
      .def("collect", &collect, "ranges"_a, "pool"_a.noconvert(), "used"_a.noconvert())
      .def("summarize", &summarize)
      .def("weigh", &weigh)
      .def("count", &count, "ranges"_a, "bins"_a.noconvert(), "above"_a.noconvert())
      .def("locate", &locate, "cuts"_a);
}

void bind_spline(py::module_& module) {
  py::class_<FittedSpline>(module, "Spline")
      .def(py::init<std::vector<double>, int>(), "at"_a, "order"_a)
      .def("weights", &FittedSpline::weights, "t"_a)
      .def("from_f32", [](const FittedSpline& self, float t) { return from_f32(self.view(), t); })
      .def("covers", &FittedSpline::covers, "t"_a)
      .def_readonly("at", &FittedSpline::at)
      .def_readonly("order", &FittedSpline::order)
      .def_readonly("knots", &FittedSpline::knots)
      .def_readonly("inverse", &FittedSpline::inverse);
}

void bind_memory(py::module_& module) {
  module.attr("IDLE_SECONDS") = Block::kIdleSeconds;
  module.def("address_space_is_limited", &address_space_is_limited);
  py::class_<Mapping>(module, "Mapping", py::buffer_protocol())
      .def_buffer([](Mapping& self) {
        return py::buffer_info(static_cast<const uint8_t*>(self.data), py::ssize_t(self.size));
      })
      .def(py::init<int, int64_t>(), "descriptor"_a, "size"_a)
      .def_readonly("size", &Mapping::size)
      .def_property_readonly("address", [](const Mapping& self) { return uintptr_t(self.data); });
  py::class_<Block>(module, "Block", py::buffer_protocol())
      .def(py::init<int64_t>())
      .def_buffer([](Block& self) {
        return py::buffer_info(static_cast<uint8_t*>(self.data), py::ssize_t(self.size));
      })
      .def_static("pooled_bytes", &Block::pooled_bytes)
      .def_static("limit_pool", &Block::limit_pool, "bytes"_a)
      .def_static("empty_pool", &Block::empty_pool);
}

}  // namespace
}  // namespace ckpt

PYBIND11_MODULE(_cpu, module) {
  py::register_local_exception_translator(ckpt::translate);
  ckpt::bind_table(module);
  ckpt::bind_passes(module);
  ckpt::bind_spline(module);
  ckpt::bind_memory(module);
  ckpt::bind_staging(module);
  ckpt::bind_watch(module);
}
