// Python's objects and functions, as C++ uses them. Everything here needs the GIL.
#pragma once
#include <cstdint>
#include <exception>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "api.h"

namespace cktune::python {

// A call into Python has failed, and has set Python's exception.
struct Raised {};

inline PyObject* device_error = nullptr;  // cktune.DeviceError
inline PyObject* none = nullptr;

// Owns one reference.
class Object {
 public:
  // Takes over a new reference, which is null if the call that made it has failed.
  explicit Object(PyObject* owned) : object_(owned) {
    if (!owned) throw Raised{};
  }
  Object(Object&& other) noexcept : object_(other.release()) {}

  // As Python exits it ends daemon threads, whose stacks then unwind without the GIL.
  ~Object() {
    if (object_ && Py_IsInitialized()) Py_DecRef(object_);
  }

  static Object borrowed(PyObject* object) {
    Py_IncRef(object);
    return Object(object);
  }

  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

  Object attribute(const char* name) const { return Object(PyObject_GetAttrString(object_, name)); }
  Object operator[](Py_ssize_t index) const { return Object(PySequence_GetItem(object_, index)); }
  Py_ssize_t size() const { return checked(PySequence_Size(object_)); }
  bool is_true() const { return checked(PyObject_IsTrue(object_)); }
  long long integer() const { return checked(PyLong_AsLongLong(object_)); }
  std::uintptr_t address() const { return checked(PyLong_AsUnsignedLongLongMask(object_)); }
  void* handle() const { return reinterpret_cast<void*>(address()); }

  std::string bytes() const {
    char* data = nullptr;
    Py_ssize_t size = 0;
    checked(PyBytes_AsStringAndSize(object_, &data, &size));
    return std::string(data, size);
  }

  template <class Number>
  std::vector<Number> numbers() const {
    std::vector<Number> values(size());
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = (*this)[i].integer();
    return values;
  }

 private:
  static long long checked(long long result) {
    if (result == -1 && PyErr_Occurred()) throw Raised{};
    return result;
  }

  PyObject* object_;
};

inline Object from_address(std::uintptr_t address) {
  return Object(PyLong_FromUnsignedLongLong(address));
}

inline Object from_handle(const void* handle) {
  return from_address(reinterpret_cast<std::uintptr_t>(handle));
}

// The arguments of a call from Python.
struct Call {
  Object operator[](Py_ssize_t index) const {
    if (index >= count) throw std::invalid_argument("A call of the launcher lacks an argument.");
    return Object::borrowed(arguments[index]);
  }

  // What `closure` gave the function.
  template <class State>
  State& state() const {
    return *static_cast<State*>(PyCapsule_GetPointer(self, nullptr));
  }

  PyObject* self;
  PyObject* const* arguments;
  Py_ssize_t count;
};

template <Object (*kFunction)(const Call&)>
PyObject* call_from_python(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  try {
    return kFunction({self, arguments, count}).release();
  } catch (const Raised&) {
    return nullptr;
  } catch (const std::exception& error) {
    PyErr_SetString(device_error, error.what());
    return nullptr;
  }
}

// A built-in function, which Python calls several times faster than one of ctypes.
template <Object (*kFunction)(const Call&)>
Object function(const char* name, PyObject* self = nullptr) {
  static PyMethodDef method{name, call_from_python<kFunction>, kFastCall, nullptr};
  return Object(PyCFunction_NewEx(&method, self, nullptr));
}

// A function that owns some state. The garbage collector cannot see the objects that the state
// holds, so they must not lead back to the function.
template <Object (*kFunction)(const Call&), class State>
Object closure(const char* name, State state) {
  const auto destroy = [](PyObject* capsule) {
    delete static_cast<State*>(PyCapsule_GetPointer(capsule, nullptr));
  };
  const Object capsule(PyCapsule_New(new State(std::move(state)), nullptr, destroy));
  return function<kFunction>(name, capsule.get());
}

// Lets other threads run during work that may wait for a device, and touches nothing of Python's.
// No destructor takes the GIL back, since that is where an exiting Python ends a daemon thread.
template <class Work>
void without_gil(Work work) {
  std::exception_ptr failure;
  PyThreadState* const thread = PyEval_SaveThread();
  try {
    work();
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  PyEval_RestoreThread(thread);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace cktune::python
