// Notices that a model's tensors were replaced or moved. A slider asks at every step, where a loop
// in Python would cost more than a GPU takes for the step itself.
#include "cpu/bindings.h"

namespace ckpt {
namespace {

// The parts that are used here of DLPack's C interface, major version 1. Newer torch releases have
// it, and it describes a tensor in a third of the time of a call to `data_ptr`.
struct DlTensor {
  char* data;
  int32_t device_type, device_id, ndim;
  uint32_t dtype;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct DlExchange {
  uint32_t major, minor;
  const void* others[4];
  int (*describe)(PyObject* tensor, DlTensor* out);
};

const DlExchange* exchange_of(py::handle type) {
  constexpr const char* kName = "dlpack_exchange_api";
  const py::object capsule = py::getattr(type, "__dlpack_c_exchange_api__", py::none());
  if (!PyCapsule_IsValid(capsule.ptr(), kName)) return nullptr;
  const auto* api = static_cast<const DlExchange*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  return api->major == 1 && api->describe ? api : nullptr;
}

class Watch {
 public:
  Watch(const py::list& holders, const py::list& keys, const py::list& tensors, py::handle type)
      : exchange_(exchange_of(type)), data_ptr_(type.attr("data_ptr")) {
    for (size_t i = 0; i < holders.size(); ++i) {
      places_.push_back({holders[i], keys[i], holders[i][keys[i]]});
    }
    for (const py::handle tensor : tensors) {
      tensors_.emplace_back(py::reinterpret_borrow<py::object>(tensor), fingerprint(tensor.ptr()));
    }
  }

  bool changed() const {
    for (const Place& place : places_) {
      if (!place.is_current()) return true;
    }
    for (const auto& [tensor, seen] : tensors_) {
      if (fingerprint(tensor.ptr()) != seen) return true;
    }
    return false;
  }

 private:
  struct Place {
    py::object holder, key, value;

    bool is_current() const {
      if (PyDict_CheckExact(holder.ptr()))
        return PyDict_GetItem(holder.ptr(), key.ptr()) == value.ptr();
      const auto found =
          py::reinterpret_steal<py::object>(PyObject_GetItem(holder.ptr(), key.ptr()));
      if (!found) PyErr_Clear();
      return found.is(value);
    }
  };

  // Of the tensor's address and, through DLPack, the arrangement of its elements there.
  uint64_t fingerprint(PyObject* tensor) const {
    if (DlTensor found; exchange_ && exchange_->describe(tensor, &found) == 0) {
      uint64_t hash = uint64_t(found.data) + found.byte_offset;
      const auto mix_in = [&hash](uint64_t value) { hash = hash * 0x9e3779b97f4a7c15 + value; };
      mix_in(found.dtype);
      for (int axis = 0; axis < found.ndim; ++axis) {
        mix_in(found.shape[axis]), mix_in(found.strides ? found.strides[axis] : 0);
      }
      return hash;
    }
    PyErr_Clear();  // DLPack has no name for some dtypes
    return data_ptr_(py::handle(tensor)).cast<uint64_t>();
  }

  const DlExchange* exchange_;
  py::object data_ptr_;
  std::vector<Place> places_;
  std::vector<std::pair<py::object, uint64_t>> tensors_;
};

}  // namespace

void bind_watch(py::module_& module) {
  py::class_<Watch>(module, "Watch")
      .def(py::init<const py::list&, const py::list&, const py::list&, py::handle>())
      .def("changed", &Watch::changed);
}

}  // namespace ckpt
