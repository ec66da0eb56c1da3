// What a launcher does on each kind of device. Python and bundles both launch through this.
#pragma once
#include <dlfcn.h>

#include <initializer_list>
#include <stdexcept>
#include <string>

#include "ready_launch.h"

namespace cktune::launch {

// A device or its driver is missing, or has refused something.
struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Device {
 public:
  virtual ~Device() = default;

  // Does all the work that does not depend on addresses. Never called by two threads at once.
  virtual void bind(void* module, ReadyLaunch& launch) = 0;

  virtual void run(const std::vector<ReadyLaunch>& launches, Addresses addresses,
                   void* stream) const = 0;
};

class Gpu : public Device {
 public:
  // Returns a module. None is ever unloaded, since a stream or a graph may still hold its kernels.
  virtual void* load(std::string image) = 0;

  // Whether a graph is recording the stream's launches.
  virtual bool is_capturing(void* stream) const = 0;

  const std::string& arch() const { return arch_; }

 protected:
  std::string arch_;
};

// Of several names for a library, one that the process already uses comes first: two copies of a
// GPU's runtime would share no streams.
inline void* open_library(std::initializer_list<const char*> names, const std::string& advice) {
  for (const int mode : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
    for (const char* name : names) {
      if (void* library = dlopen(name, mode)) return library;
    }
  }
  const char* cause = dlerror();
  throw DeviceError(advice + " (" + (cause ? cause : "the loader gave no reason") + ")");
}

inline void* symbol_of(void* library, const char* name, const char* advice) {
  if (void* symbol = dlsym(library, name)) return symbol;
  throw DeviceError(std::string(name) + " is missing. " + advice);
}

template <class Function>
void find_symbol(void* library, const char* name, Function*& function, const char* advice) {
  function = reinterpret_cast<Function*>(symbol_of(library, name, advice));
}

// The message for a failed call of a driver, which may know neither the status's name nor its text.
inline std::string describe_failure(const char* call, int status, const char* name,
                                    const char* text) {
  return std::string(call) + " failed with " + (name ? name : std::to_string(status)) + ": " +
         (text ? text : "an unknown error") + ".";
}

inline void check_index(const std::string& backend, int index, int count) {
  if (index < 0 || index >= count) {
    throw DeviceError("There is no " + backend + ":" + std::to_string(index) +
                      ": this machine has " + std::to_string(count) + " of that kind.");
  }
}

}  // namespace cktune::launch
