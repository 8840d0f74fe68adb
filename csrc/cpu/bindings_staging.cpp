// Windows, and tables for the GPU.
#include "cpu/bindings.h"
#include "cpu/gpu_table.h"
#include "cpu/windows.h"

using namespace pybind11::literals;

namespace ckpt {
namespace {

template <class T>
Array<T> as_array(const std::vector<T>& values) {
  return Array<T>(values.size(), values.data());
}

std::vector<bool> as_flags(const Array<bool>& flags) {
  return std::vector<bool>(flags.data(), flags.data() + flags.size());
}

py::object next_window(Windows& windows, int64_t budget) {
  const Window window = windows.next(budget);
  if (window.jobs.empty()) return py::none();
  return py::make_tuple(py::make_tuple(as_array(window.jobs), as_array(window.inputs),
                                       as_array(window.weights), as_array(window.masks)),
                        as_array(window.origins), as_array(window.loads.list),
                        as_array(window.saves.list), window.loads.bytes, window.saves.bytes,
                        window.done);
}

GpuTable gpu_table(const OwnedTable& owned, const FittedSpline* curve,
                   const std::optional<std::string>& survey) {
  if (!survey) return {owned.table, curve, std::nullopt};
  const auto found = std::find(kKernelNames, kKernelNames + kKernelCount, *survey);
  return {owned.table, curve, Kernel(found - kKernelNames)};
}

Array<Launch> write(const GpuTable& table, Array<uint8_t> buffer, uint64_t address,
                    Array<Extent> extents) {
  char* const bytes = reinterpret_cast<char*>(buffer.mutable_data());
  if (buffer.size() < table.size() || (uintptr_t(bytes) | address) % 16 != 0) {
    throw std::invalid_argument("the buffer does not suit the table");
  }
  return as_array(table.write(bytes, address, Stores(extents.data(), extents.size(), {})));
}

}  // namespace

void bind_staging(py::module_& module) {
  PYBIND11_NUMPY_DTYPE(Transfer, store, offset, size, buffer_offset);
  PYBIND11_NUMPY_DTYPE(Launch, kernel, blocks, jobs, job_count, tasks, faults, spline, weights,
                       anchors, order, extrapolate, t, t_address, t_dtype, ranges, results, above,
                       width, relative);
  module.attr("LAUNCH") = py::dtype::of<Launch>();
  module.attr("KERNELS") = std::vector<std::string>(kKernelNames, kKernelNames + kKernelCount);
  module.attr("BLOCK_THREADS") = kBlockThreads;
  py::class_<Windows>(module, "Windows")
      .def(py::init(
               [](const OwnedTable& owned, Array<bool> loaded, Array<bool> saved, int64_t granule) {
                 return Windows(owned.table, as_flags(loaded), as_flags(saved), granule);
               }),
           py::keep_alive<1, 2>())
      .def("next", &next_window, "budget"_a);
  py::class_<GpuTable>(module, "GpuTable")
      .def(py::init(&gpu_table), "table"_a, "curve"_a = nullptr, "survey"_a = std::nullopt,
           py::keep_alive<1, 2>(), py::keep_alive<1, 3>())
      .def_property_readonly("size", &GpuTable::size)
      .def_property_readonly("faults_offset", &GpuTable::faults_offset)
      .def("write", &write, "buffer"_a.noconvert(), "address"_a, "extents"_a);
}

}  // namespace ckpt
