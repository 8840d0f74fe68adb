// The `_cuda` module. Streams, events and memory all belong to torch, on the Python side.
#include <pybind11/pybind11.h>

#include <cstring>
#include <stdexcept>
#include <string>

#include "cuda/enqueue.h"

PYBIND11_MODULE(_cuda, module) {
  module.attr("SOURCE_DIGEST") = uint64_t{CKPT_SOURCE_DIGEST};
  module.def("launch", [](const std::string& record, int device, uintptr_t stream) {
    ckpt::Launch launch;
    if (record.size() != sizeof launch) throw std::runtime_error("_cpu and _cuda do not match");
    memcpy(&launch, record.data(), sizeof launch);
    if (const char* error = ckpt::enqueue(launch, device, reinterpret_cast<void*>(stream))) {
      throw std::runtime_error(error);
    }
  });
}
