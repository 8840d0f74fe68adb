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

std::optional<Window> next_window(Windows& windows, int64_t budget) {
  Window window = windows.next(budget);
  return window.jobs.empty() ? std::nullopt : std::optional(std::move(window));
}

py::tuple arrays_of(const Window& window) {
  return py::make_tuple(as_array(window.jobs), as_array(window.inputs), as_array(window.weights),
                        as_array(window.masks));
}

// The jobs and inputs that carry out transfers, for a buffer that starts `offset` into a store.
py::tuple copies(const Array<Transfer>& transfers, int32_t buffer, int64_t offset, bool inward) {
  std::vector<Job> jobs;
  std::vector<Operand> inputs;
  for (int64_t i = 0; i < transfers.size(); ++i) {
    const Transfer& transfer = transfers.data()[i];
    const Operand stored{transfer.offset, int32_t(transfer.store), kBytes};
    const Operand buffered{offset + transfer.buffer_offset, buffer, kBytes};
    jobs.push_back({inward ? buffered : stored, 0, transfer.size, i, 0, 1, kPick, kWeight, i});
    inputs.push_back(inward ? stored : buffered);
  }
  return py::make_tuple(as_array(jobs), as_array(inputs));
}

Stores stores_of(const Array<Extent>& extents) { return {extents.data(), extents.size(), {}}; }

GpuTable gpu_table(const OwnedTable& owned, Array<Extent> extents, const FittedSpline* curve,
                   const std::optional<std::string>& survey) {
  if (!survey) return {owned.table, stores_of(extents), curve, std::nullopt};
  const auto found = std::find(kKernelNames, kKernelNames + kKernelCount, *survey);
  return {owned.table, stores_of(extents), curve, Kernel(found - kKernelNames)};
}

py::list write(const GpuTable& table, Array<uint8_t> buffer, uint64_t address,
               Array<Extent> extents) {
  char* const bytes = reinterpret_cast<char*>(buffer.mutable_data());
  if (buffer.size() < table.size() || (uintptr_t(bytes) | address) % 16 != 0) {
    throw std::invalid_argument("the buffer does not suit the table");
  }
  py::list records;
  for (const Launch& launch : table.write(bytes, address, stores_of(extents))) {
    records.append(py::bytes(reinterpret_cast<const char*>(&launch), sizeof launch));
  }
  return records;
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
  module.def("copies", &copies, "transfers"_a, "buffer"_a, "offset"_a, "inward"_a);
  // Arrays are made only when asked for: the GPU's route needs none, unless there is a fault.
  py::class_<Window>(module, "Window")
      .def("arrays", &arrays_of)
      .def("__len__", [](const Window& self) { return self.jobs.size(); })
      .def_property_readonly("origins", [](const Window& self) { return as_array(self.origins); })
      .def_property_readonly("loads", [](const Window& self) { return as_array(self.loads.list); })
      .def_property_readonly("saves", [](const Window& self) { return as_array(self.saves.list); })
      .def_property_readonly("load_bytes", [](const Window& self) { return self.loads.bytes; })
      .def_property_readonly("save_bytes", [](const Window& self) { return self.saves.bytes; })
      .def_readonly("done", &Window::done);
  py::class_<Windows>(module, "Windows")
      .def(py::init(
               [](const OwnedTable& owned, Array<bool> loaded, Array<bool> saved, int64_t granule) {
                 return Windows(owned.table, as_flags(loaded), as_flags(saved), granule);
               }),
           py::keep_alive<1, 2>())
      .def("next", &next_window, "budget"_a);
  py::class_<GpuTable>(module, "GpuTable")
      .def(py::init([](const Window& window, Array<Extent> extents) {
             return GpuTable(window.table(), stores_of(extents), nullptr, {});
           }),
           py::keep_alive<1, 2>())
      .def(py::init(&gpu_table), "table"_a, "extents"_a, "curve"_a = nullptr,
           "survey"_a = std::nullopt, py::keep_alive<1, 2>(), py::keep_alive<1, 4>())
      .def_property_readonly("size", &GpuTable::size)
      .def_property_readonly("faults_offset", &GpuTable::faults_offset)
      .def("write", &write, "buffer"_a.noconvert(), "address"_a, "extents"_a);
}

}  // namespace ckpt
