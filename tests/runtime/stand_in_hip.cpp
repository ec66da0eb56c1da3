// A stand-in for libamdhip64.so, below the real bindings. It describes two small MI300s, keeps
// "device" memory on the host, and answers misuse with HIP's errors.
//
// It runs a kernel by calling its twin, the same source compiled for the host. The folder that
// STAND_IN_TWINS names holds three files for each code object: NAME.hsaco, the twin NAME.so, and
// NAME.kernels, which lists what the code object's metadata says of each kernel.
#include <dlfcn.h>
#include <elf.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace {

enum Status {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInvalidConfiguration = 9,
  kInvalidMemcpyDirection = 21,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kInvalidHandle = 400,
  kIllegalState = 401,
  kNotFound = 500,
  kNotReady = 600,
  kIllegalAddress = 700,
  kLaunchFailure = 719,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
};

constexpr int kDevices = 2;
constexpr int kComputeUnits = 4;
constexpr size_t kMemoryBytes = size_t{4} << 30;
constexpr size_t kLdsBytes = 65536;
constexpr int kThreadsPerUnit = 2048;
constexpr int kRelaxedCapture = 2;

// Byte offsets in hipDeviceProp_tR0600.
namespace property {
constexpr size_t kName = 0, kClockRate = 348, kMultiProcessorCount = 388, kMemoryClockRate = 608,
                 kMemoryBusWidth = 612, kL2CacheSize = 616, kGcnArchName = 1160, kEnd = 1472;
}

using Handle = uintptr_t;
using Work = std::function<void()>;
using Clock = std::chrono::steady_clock;

// The Launch of native/emulator/threads.h, and then what only other twins read.
struct TwinLaunch {
  long long blocks, threads, range_count;
  const unsigned long long* ranges;
  long long cluster = 1, shared_bytes = 0, dependent = 0;
  long long blocks_z = 1;
};

struct Parameter {
  size_t offset, size;
  bool is_pointer;
};

struct Function {
  int device;
  size_t most_threads, lds_bytes;
  std::vector<Parameter> parameters;
  const char* (*twin)(void* const*, const TwinLaunch*);
};

struct Module {
  int device;
  std::map<std::string, Handle> functions;
};

struct Graph {
  int device;
  std::vector<Work> nodes;
  std::vector<std::shared_ptr<void>> user_objects;  // The last copy to go calls the destructor.
};

// Work waits here until something synchronises, so that a missing wait gives stale results.
struct Stream {
  int device;
  std::vector<Work> pending;
  std::optional<Graph> capture;
  bool capture_invalidated = false;
  Handle capture_id = 0;  // It is also the handle of the graph, while that is being captured.
};

struct Event {
  int device;
  Stream* recorded_on = nullptr;
  std::optional<Clock::time_point> time;
};

struct Allocation {
  int device;
  size_t size;
};

std::mutex runtime_lock;
Handle last_handle = 0x1000;
std::map<Handle, Module> modules;
std::map<Handle, Function> functions;
std::map<Handle, Stream> streams;
std::map<Handle, Event> events;
std::map<Handle, Graph> graphs, executables;
std::map<Handle, std::shared_ptr<void>> user_objects;
std::map<uintptr_t, Allocation> allocations;
Stream default_streams[kDevices] = {{0}, {1}};
Status fault = kSuccess;
thread_local int current_device = 0;
thread_local int capture_mode = 0;
thread_local Status last_error = kSuccess;

const char* setting(const char* name, const char* usual) {
  const char* value = getenv(name);
  return value ? value : usual;
}

template <class Body>
Status call(Body body) {
  std::lock_guard guard(runtime_lock);
  const Status status = body();
  if (status != kSuccess) last_error = status;
  return status;
}

template <class T>
Status add(std::map<Handle, T>& table, Handle* handle, T object) {
  table.emplace(*handle = ++last_handle, std::move(object));
  return kSuccess;
}

// Stricter than HIP, which lets some calls use the objects of a device that is not current.
template <class T>
T* find(std::map<Handle, T>& table, Handle handle) {
  const auto entry = table.find(handle);
  return entry != table.end() && entry->second.device == current_device ? &entry->second : nullptr;
}

Stream* find_stream(Handle handle) {
  return handle ? find(streams, handle) : &default_streams[current_device];
}

template <class Visit>
void each_stream(Visit visit) {
  for (Stream& stream : default_streams) visit(stream);
  for (auto& [handle, stream] : streams) visit(stream);
}

Status drain(Stream& stream) {
  for (const Work& work : std::exchange(stream.pending, {})) {
    if (fault == kSuccess) work();
  }
  return fault;
}

Status enqueue(Handle handle, Work work) {
  Stream* stream = find_stream(handle);
  if (!stream) return kInvalidHandle;
  if (stream->capture_invalidated) return kCaptureInvalidated;
  (stream->capture ? stream->capture->nodes : stream->pending).push_back(std::move(work));
  return fault;
}

bool breaks_capture(Stream& stream) {
  return stream.capture_invalidated = stream.capture.has_value();
}

bool breaks_any_capture() {
  if (capture_mode == kRelaxedCapture) return false;
  bool broken = false;
  each_stream([&](Stream& stream) { broken |= breaks_capture(stream); });
  return broken;
}

bool on_device(const void* pointer, size_t size) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  const auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return false;
  const auto& [start, allocation] = *std::prev(after);
  return allocation.device == current_device && address + size <= start + allocation.size;
}

size_t free_bytes() {
  size_t left = kMemoryBytes;
  for (const auto& [start, allocation] : allocations) {
    if (allocation.device == current_device) left -= allocation.size;
  }
  return left;
}

// An image comes with no length, but the linker puts the section headers last.
std::optional<std::filesystem::path> find_twin(const char* image) {
  if (memcmp(image, ELFMAG, SELFMAG)) return std::nullopt;
  Elf64_Ehdr header;
  memcpy(&header, image, sizeof header);
  const std::string wanted(image, header.e_shoff + header.e_shnum * header.e_shentsize);
  for (const auto& entry : std::filesystem::directory_iterator(setting("STAND_IN_TWINS", "."))) {
    if (entry.path().extension() != ".hsaco") continue;
    std::ifstream file(entry.path(), std::ios::binary);
    if (std::string(std::istreambuf_iterator<char>(file), {}) == wanted) return entry.path();
  }
  return std::nullopt;
}

void run(const Function& function, std::vector<char> packed, TwinLaunch launch) {
  std::vector<void*> arguments;
  for (const Parameter& parameter : function.parameters) {
    arguments.push_back(packed.data() + parameter.offset);
    if (!parameter.is_pointer) continue;
    const void* pointer = *static_cast<void**>(arguments.back());
    if (pointer && !on_device(pointer, 0)) fault = kIllegalAddress;
  }
  if (fault != kSuccess) return;
  if (const char* message = function.twin(arguments.data(), &launch)) {
    fprintf(stderr, "The kernel faulted: %s\n", message);
    fault = kLaunchFailure;
  }
}

}  // namespace

extern "C" {

const char* hipGetErrorString(Status) { return "the stand-in refused"; }
const char* hipGetErrorName(Status status) {
  static const std::map<Status, const char*> kNames{{kInvalidValue, "hipErrorInvalidValue"},
                                                    {kInvalidImage, "hipErrorInvalidImage"},
                                                    {kNotFound, "hipErrorNotFound"},
                                                    {kLaunchFailure, "hipErrorLaunchFailure"}};
  return kNames.count(status) ? kNames.at(status) : "hipErrorUnknown";
}
Status hipGetLastError() { return std::exchange(last_error, kSuccess); }
Status hipGetDeviceCount(int* count) { return *count = kDevices, kSuccess; }
Status hipGetDevice(int* device) { return *device = current_device, kSuccess; }

Status hipRuntimeGetVersion(int* version) {
  return *version = atoi(setting("STAND_IN_VERSION", "70253211")), kSuccess;
}

Status hipSetDevice(int device) {
  return call([&] {
    if (device < 0 || device >= kDevices) return kInvalidDevice;
    return current_device = device, kSuccess;
  });
}

Status hipGetDevicePropertiesR0600(char* properties, int device) {
  return call([&] {
    if (device < 0 || device >= kDevices) return kInvalidDevice;
    memset(properties, 0, property::kEnd);
    strcpy(properties + property::kName, "Stand-in MI300X");
    const char* arch = setting("STAND_IN_ARCH", "gfx942:sramecc+:xnack-");
    if (device == 0) arch = setting("STAND_IN_FIRST_ARCH", arch);
    snprintf(properties + property::kGcnArchName, 256, "%s", arch);
    const std::pair<size_t, int> numbers[] = {{property::kClockRate, 2100000},
                                              {property::kMultiProcessorCount, kComputeUnits},
                                              {property::kMemoryClockRate, 1300000},
                                              {property::kMemoryBusWidth, 8192},
                                              {property::kL2CacheSize, 4 << 20}};
    for (const auto& [offset, value] : numbers) memcpy(properties + offset, &value, sizeof value);
    return kSuccess;
  });
}

// Without STAND_IN_DIES it is a runtime from before the attribute.
Status hipDeviceGetAttribute(int* value, int attribute, int device) {
  constexpr int kNumberOfXccs = 10018;
  return call([&] {
    if (device < 0 || device >= kDevices) return kInvalidDevice;
    *value = atoi(setting("STAND_IN_DIES", "0"));
    return attribute == kNumberOfXccs && *value ? kSuccess : kInvalidValue;
  });
}

Status hipMemGetInfo(size_t* available, size_t* total) {
  return call([&] { return *available = free_bytes(), *total = kMemoryBytes, kSuccess; });
}

Status hipMalloc(void** pointer, size_t size) {
  return call([&] {
    *pointer = nullptr;
    if (breaks_any_capture()) return kCaptureUnsupported;
    if (size == 0) return kSuccess;
    if (size > free_bytes() || posix_memalign(pointer, 256, size)) return kOutOfMemory;
    allocations[reinterpret_cast<uintptr_t>(*pointer)] = {current_device, size};
    return kSuccess;
  });
}

Status hipFree(void* pointer) {
  return call([&] {
    if (breaks_any_capture()) return kCaptureUnsupported;
    each_stream([](Stream& stream) {
      if (stream.device == current_device) drain(stream);
    });
    if (pointer && !allocations.erase(reinterpret_cast<uintptr_t>(pointer))) return kInvalidValue;
    return free(pointer), kSuccess;
  });
}

Status hipMemcpyAsync(void* to, const void* from, size_t size, int kind, Handle stream) {
  constexpr int kHostToDevice = 1, kDeviceToHost = 2, kDeviceToDevice = 3;
  return call([&] {
    if (kind < kHostToDevice || kind > kDeviceToDevice) return kInvalidMemcpyDirection;
    if (size == 0) return kSuccess;
    if (on_device(to, size) != (kind != kDeviceToHost)) return kInvalidValue;
    if (on_device(from, size) != (kind != kHostToDevice)) return kInvalidValue;
    return enqueue(stream, [=] { memcpy(to, from, size); });
  });
}

Status hipMemsetAsync(void* to, int byte, size_t size, Handle stream) {
  return call([&] {
    if (size && !on_device(to, size)) return kInvalidValue;
    return enqueue(stream, [=] { memset(to, byte, size); });
  });
}

Status hipModuleLoadData(Handle* handle, const char* image) {
  return call([&] {
    if (breaks_any_capture()) return kCaptureUnsupported;
    auto path = find_twin(image);
    void* library = path ? dlopen(path->replace_extension(".so").c_str(), RTLD_NOW) : nullptr;
    if (!library) return kInvalidImage;
    Module module{current_device};
    std::ifstream listing(path->replace_extension(".kernels"));
    Function function{current_device};
    std::string name;
    for (size_t count; listing >> name >> function.most_threads >> function.lds_bytes >> count;) {
      function.parameters.resize(count);
      for (Parameter& parameter : function.parameters) {
        listing >> parameter.offset >> parameter.size >> parameter.is_pointer;
      }
      void* twin = dlsym(library, ("cktune_" + name).c_str());
      function.twin = reinterpret_cast<decltype(function.twin)>(twin);
      if (twin) add(functions, &module.functions[name], function);
    }
    return add(modules, handle, module);
  });
}

Status hipModuleGetFunction(Handle* function, Handle handle, const char* name) {
  return call([&] {
    Module* module = find(modules, handle);
    if (!module) return kInvalidHandle;
    if (!module->functions.count(name)) return kNotFound;
    return *function = module->functions[name], kSuccess;
  });
}

Status hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Handle handle, int threads,
                                                          size_t dynamic_lds_bytes) {
  return call([&] {
    const Function* function = find(functions, handle);
    if (!function || threads <= 0) return kInvalidValue;
    const size_t lds_bytes = std::max<size_t>(function->lds_bytes + dynamic_lds_bytes, 1);
    return *blocks = std::min<int>(kLdsBytes / lds_bytes, kThreadsPerUnit / threads), kSuccess;
  });
}

Status hipModuleLaunchKernel(Handle handle, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                             unsigned threads, unsigned threads_y, unsigned threads_z,
                             unsigned dynamic_lds_bytes, Handle stream, void** table,
                             void** extra) {
  constexpr uintptr_t kBufferPointer = 1, kBufferSize = 2, kEnd = 3;
  return call([&] {
    const Function* function = find(functions, handle);
    if (!function) return kInvalidHandle;
    if (blocks_y != 1 || threads_y != 1 || threads_z != 1) return kInvalidValue;
    if (!blocks || !blocks_z || !threads || uint64_t{blocks} * threads >> 32)
      return kInvalidConfiguration;
    if (threads > function->most_threads) return kLaunchFailure;
    if (function->lds_bytes + dynamic_lds_bytes > kLdsBytes) return kInvalidValue;
    const auto tag = [&](int index) { return reinterpret_cast<uintptr_t>(extra[index]); };
    if (table || !extra || tag(0) != kBufferPointer || tag(2) != kBufferSize || tag(4) != kEnd) {
      return kInvalidValue;
    }
    const auto& parameters = function->parameters;
    const size_t size = parameters.empty() ? 0 : parameters.back().offset + parameters.back().size;
    if (*static_cast<size_t*>(extra[3]) != size) return kInvalidValue;
    const char* buffer = static_cast<const char*>(extra[1]);
    return enqueue(stream, [=, packed = std::vector<char>(buffer, buffer + size)] {
      TwinLaunch launch{blocks, threads, 0, nullptr};
      launch.blocks_z = blocks_z;
      run(*function, packed, launch);
    });
  });
}

Status hipLaunchHostFunc(Handle stream, void (*function)(void*), void* data) {
  return call([&] { return enqueue(stream, [=] { function(data); }); });
}

Status hipStreamCreateWithFlags(Handle* handle, unsigned flags) {
  return call([&] { return flags > 1 ? kInvalidValue : add(streams, handle, {current_device}); });
}

Status hipStreamSynchronize(Handle handle) {
  return call([&] {
    Stream* stream = find_stream(handle);
    if (!stream) return kInvalidHandle;
    return breaks_capture(*stream) ? kCaptureUnsupported : drain(*stream);
  });
}

Status hipEventCreate(Handle* handle) {
  return call([&] { return add(events, handle, {current_device}); });
}

Status hipEventDestroy(Handle handle) {
  return call([&] { return events.erase(handle) ? kSuccess : kInvalidHandle; });
}

Status hipEventRecord(Handle handle, Handle stream) {
  return call([&] {
    Event* event = find(events, handle);
    if (!event) return kInvalidHandle;
    *event = {current_device, find_stream(stream)};
    return enqueue(stream, [=] {
      if (Event* alive = find(events, handle)) alive->time = Clock::now();
    });
  });
}

Status hipEventSynchronize(Handle handle) {
  return call([&] {
    const Event* event = find(events, handle);
    if (!event) return kInvalidHandle;
    if (!event->recorded_on) return kSuccess;
    return breaks_capture(*event->recorded_on) ? kCaptureUnsupported : drain(*event->recorded_on);
  });
}

Status hipEventElapsedTime(float* milliseconds, Handle start_handle, Handle stop_handle) {
  return call([&] {
    const Event *start = find(events, start_handle), *stop = find(events, stop_handle);
    if (!start || !stop || !start->recorded_on || !stop->recorded_on) return kInvalidHandle;
    if (!start->time || !stop->time) return kNotReady;
    *milliseconds = std::chrono::duration<float, std::milli>(*stop->time - *start->time).count();
    return kSuccess;
  });
}

Status hipStreamBeginCapture(Handle handle, int mode) {
  return call([&] {
    if (!handle) return kCaptureUnsupported;
    Stream* stream = find_stream(handle);
    if (!stream) return kInvalidHandle;
    if (mode < 0 || mode > 2) return kInvalidValue;
    if (stream->capture) return kIllegalState;
    stream->capture_id = ++last_handle;
    return stream->capture = Graph{current_device}, kSuccess;
  });
}

Status hipStreamGetCaptureInfo_v2(Handle handle, int* status, Handle* id, Handle* graph) {
  return call([&] {
    const Stream* stream = find_stream(handle);
    if (!stream) return kInvalidHandle;
    *status = stream->capture.has_value();
    *id = *graph = stream->capture_id;
    return kSuccess;
  });
}

Status hipStreamIsCapturing(Handle handle, int* status) {
  Handle unused;
  return hipStreamGetCaptureInfo_v2(handle, status, &unused, &unused);
}

Status hipThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return kSuccess;
}

Status hipUserObjectCreate(Handle* handle, void* pointer, void (*destroy)(void*), unsigned count,
                           unsigned flags) {
  return call([&] {
    if (count != 1 || flags != 1) return kInvalidValue;
    return add(user_objects, handle, std::shared_ptr<void>(pointer, destroy));
  });
}

Status hipGraphRetainUserObject(Handle graph, Handle object, unsigned count, unsigned flags) {
  return call([&] {
    if (count != 1 || flags != 1 || !user_objects.count(object)) return kInvalidValue;
    for (auto& [handle, stream] : streams) {
      if (!stream.capture || stream.capture_id != graph) continue;
      stream.capture->user_objects.push_back(user_objects.extract(object).mapped());
      return kSuccess;
    }
    return kInvalidValue;
  });
}

Status hipStreamEndCapture(Handle handle, Handle* graph) {
  return call([&] {
    Stream* stream = find_stream(handle);
    if (!stream) return kInvalidHandle;
    auto captured = std::exchange(stream->capture, std::nullopt);
    if (!captured) return kIllegalState;
    if (std::exchange(stream->capture_invalidated, false)) return kCaptureInvalidated;
    return add(graphs, graph, *captured);
  });
}

Status hipGraphInstantiateWithFlags(Handle* executable, Handle handle, unsigned long long flags) {
  return call([&] {
    const Graph* graph = find(graphs, handle);
    return graph && !flags ? add(executables, executable, *graph) : kInvalidValue;
  });
}

Status hipGraphUpload(Handle executable, Handle stream) {
  return call([&] {
    return find(executables, executable) && find_stream(stream) ? kSuccess : kInvalidValue;
  });
}

Status hipGraphLaunch(Handle handle, Handle stream) {
  return call([&] {
    const Graph* executable = find(executables, handle);
    if (!executable) return kInvalidValue;
    for (const Work& node : executable->nodes) {
      if (const Status status = enqueue(stream, node)) return status;
    }
    return kSuccess;
  });
}

Status hipGraphDestroy(Handle handle) {
  return call([&] { return graphs.erase(handle) ? kSuccess : kInvalidValue; });
}

Status hipGraphExecDestroy(Handle handle) {
  return call([&] { return executables.erase(handle) ? kSuccess : kInvalidValue; });
}

}  // extern "C"
