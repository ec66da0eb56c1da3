// The launcher as Python calls it. cktune/runtime/launcher.py compiles and loads this.
#include "launch/cpu_device.h"
#include "launch/cuda_device.h"
#include "launch/hip_device.h"
#include "operands.h"
#include "plans.h"

namespace cktune::python {
namespace {

// Python holds a device as a number. None is ever destroyed, so a bound launch may outlive
// anything.
Object from_device(launch::Device* device) { return from_handle(device); }
launch::Device& device_of(const Object& handle) {
  return *static_cast<launch::Device*>(handle.handle());
}
launch::Gpu& gpu_of(const Object& handle) { return static_cast<launch::Gpu&>(device_of(handle)); }

// open_cpu(the thread pool's library, threads)
Object open_cpu(const Call& call) {
  return from_device(new launch::CpuDevice(call[0].handle(), count_of(call[1])));
}

// open_cuda(index)
Object open_cuda(const Call& call) {
  const int index = call[0].integer();
  launch::Device* device = nullptr;
  without_gil([&] { device = new launch::CudaDevice(index); });
  return from_device(device);
}

// open_hip(the runtime's library, index)
Object open_hip(const Call& call) {
  return from_device(new launch::HipDevice(call[0].handle(), call[1].integer()));
}

// load(gpu, image) gives a module.
Object load(const Call& call) {
  launch::Gpu& gpu = gpu_of(call[0]);
  std::string image = call[1].bytes();
  void* module = nullptr;
  without_gil([&] { module = gpu.load(std::move(image)); });
  return from_handle(module);
}

// is_capturing(gpu, stream)
Object is_capturing(const Call& call) {
  const launch::Gpu& gpu = gpu_of(call[0]);
  void* const stream = call[1].handle();
  bool answer = false;
  without_gil([&] { answer = gpu.is_capturing(stream); });
  return Object(PyBool_FromLong(answer));
}

struct BoundLaunch {
  const launch::Device& device;
  std::vector<launch::ReadyLaunch> launches;
};

// launch(addresses, stream)
Object run(const Call& call) {
  const BoundLaunch& bound = call.state<BoundLaunch>();
  const Object given = call[0];
  void* const stream = call[1].handle();
  std::uintptr_t addresses[kMostSlots];  // Only the slots that the launch uses are set.
  for (const launch::ReadyLaunch& each : bound.launches) {
    for (const auto& pointer : each.pointers)
      addresses[pointer.slot] = given[pointer.slot].address();
    for (const auto& map : each.maps) addresses[map.slot] = given[map.slot].address();
  }
  without_gil([&] { bound.device.run(bound.launches, addresses, stream); });
  return Object::borrowed(none);
}

// bind(device, module, Launch, the kernel's symbol, its arguments' members) gives a `launch`.
Object bind(const Call& call) {
  launch::Device& device = device_of(call[0]);
  void* const module = call[1].handle();
  BoundLaunch bound{device, {}};
  bound.launches.push_back(read_launch(call[2], call[3], call[4]));
  without_gil([&] { device.bind(module, bound.launches[0]); });
  return closure<run>("launch", std::move(bound));
}

// Returns the functions by name.
Object functions(const Call& call) {
  device_error = call[0].release();
  none = Py_BuildValue("");
  Object all(PyDict_New());
  const auto add = [&](const char* name, const Object& value) {
    if (PyDict_SetItemString(all.get(), name, value.get())) throw Raised{};
  };
#define CKTUNE_ADD(name) add(#name, function<name>(#name))
  CKTUNE_ADD(open_cpu);
  CKTUNE_ADD(open_cuda);
  CKTUNE_ADD(open_hip);
  CKTUNE_ADD(load);
  CKTUNE_ADD(is_capturing);
  CKTUNE_ADD(bind);
  CKTUNE_ADD(operand_reader);
  CKTUNE_ADD(use_torch);
  CKTUNE_ADD(signature);
#undef CKTUNE_ADD
  return all;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) PyObject* cktune_launcher(PyObject* error_class) {
  return call_from_python<functions>(nullptr, &error_class, 1);
}

}  // namespace cktune::python
