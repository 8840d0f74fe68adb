// Notices that a model's tensors were replaced or moved. A slider asks at every step, where a loop
// in Python would cost more than a GPU takes for the step itself.
#include "cpu/bindings.h"

namespace ckpt {
namespace {

// The parts that are used here of DLPack's C interface, major version 1. Newer torch releases have
// it, and it gives a tensor's address and strides in less time than `data_ptr` takes.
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
  // `keys` has a set for each of the holders, which are mappings.
  Watch(const py::list& holders, const py::list& keys, const py::list& tensors, py::handle type)
      : exchange_(exchange_of(type)), data_ptr_(type.attr("data_ptr")) {
    for (size_t i = 0; i < holders.size(); ++i) add_places(holders[i], keys[i]);
    for (const py::handle tensor : tensors) {
      tensors_.push_back(
          {own(tensor), fingerprint(tensor.ptr()), tensor.attr("_cdata").cast<uintptr_t>()});
    }
  }

  bool changed() const {
    for (const Place& place : places_) {
      if (!place.is_current()) return true;
    }
    for (size_t i = 0; i < tensors_.size(); ++i) {
      // Between steps the model has run, and pushed all these objects out of the cache.
      if (i + kAhead < tensors_.size()) tensors_[i + kAhead].prefetch();
      if (fingerprint(tensors_[i].object.ptr()) != tensors_[i].seen) return true;
    }
    return false;
  }

 private:
  static constexpr size_t kAhead = 4;

  struct Watched {
    py::object object;
    uint64_t seen;
    uintptr_t inside;  // where torch keeps the tensor's description; only ever a hint

    void prefetch() const {
      __builtin_prefetch(object.ptr());
      for (int i = 0; i < 192; i += 64) __builtin_prefetch(reinterpret_cast<char*>(inside + i));
    }
  };

  struct Place {
    py::object holder, key, value;
    Py_ssize_t entry = 0;  // where a dict has the key, which is quicker to look at than to find

    bool is_current() const {
      PyObject *own_key, *own_value;
      Py_ssize_t next = entry;
      const bool unmoved = PyDict_CheckExact(holder.ptr()) &&
                           PyDict_Next(holder.ptr(), &next, &own_key, &own_value) &&
                           own_key == key.ptr();
      if (unmoved) return own_value == value.ptr();
      const auto found =
          py::reinterpret_steal<py::object>(PyObject_GetItem(holder.ptr(), key.ptr()));
      if (!found) PyErr_Clear();
      return found.is(value);
    }
  };

  void add_places(py::handle holder, const py::set& keys) {
    if (!PyDict_CheckExact(holder.ptr())) {
      for (const py::handle key : keys) places_.push_back({own(holder), own(key), holder[key]});
      return;
    }
    PyObject *key, *value;
    for (Py_ssize_t entry = 0, next = 0; PyDict_Next(holder.ptr(), &next, &key, &value);
         entry = next) {
      if (keys.contains(py::handle(key)))
        places_.push_back({own(holder), own(key), own(value), entry});
    }
  }

  static py::object own(py::handle handle) { return py::reinterpret_borrow<py::object>(handle); }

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
  std::vector<Watched> tensors_;
};

}  // namespace

void bind_watch(py::module_& module) {
  py::class_<Watch>(module, "Watch")
      .def(py::init<const py::list&, const py::list&, const py::list&, py::handle>())
      .def("changed", &Watch::changed);
}

}  // namespace ckpt
