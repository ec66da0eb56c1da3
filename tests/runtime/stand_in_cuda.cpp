// A stand-in for the NVIDIA driver, below the real bindings. It runs no kernel: it describes an
// H100, keeps "device" memory on the host, and prints each launch as a line of JSON, after a line
// for its graph if it has one. It refuses the tensor maps and launches that break the driver's
// documented rules.
#include <elf.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace {

struct Attribute {
  int id;
  alignas(8) unsigned value[16];
};

struct Config {
  unsigned grid[3], block[3], shared;
  uint64_t stream;
  Attribute* attributes;
  unsigned count;
};

struct Function {
  std::string name;
  size_t image_hash;
  std::vector<size_t> parameter_bytes;
  unsigned shared_limit = 48 << 10;
};

struct Module {
  std::map<std::string, Function> functions;
};

// The recipe itself, where the driver would put its encoding.
struct TensorMap {
  uint64_t address, sizes[5], stride_bytes[4];
  uint16_t box[5];
  int16_t lower[3], upper[3];
  uint8_t element_strides[5], rank, type, interleave, swizzle, promotion, fill, im2col;
  uint8_t unused[14];
};
static_assert(sizeof(TensorMap) == 128);

constexpr int kInvalidValue = 1, kOutOfMemory = 2, kInvalidImage = 200, kInvalidContext = 201,
              kNotFound = 500;
constexpr int kClusterDimension = 4, kDependent = 6, kMaxDynamicSharedBytes = 8;

// The first is a new stream whenever it is used, like a handle that is freed and given out again.
constexpr uint64_t kReusedStream = 98, kCapturingStream = 99;
constexpr int kRelaxedCapture = 2, kCaptureUnsupported = 900;

thread_local uint64_t context_depth = 0;
thread_local int capture_mode = 0;
const bool quiet = getenv("STAND_IN_QUIET");

int succeed() { return 0; }

template <int kValue>
int give(int* out) {
  return *out = kValue, 0;
}

int give_handle(uint64_t* out) { return *out = 1, 0; }
int driver_version(int* out) { return *out = atoi(getenv("STAND_IN_DRIVER_VERSION")), 0; }
int device_name(char* out) { return strcpy(out, "Stand-in H100"), 0; }
int error_string(int, const char** out) { return *out = "the stand-in refused", 0; }
int push_context() { return ++context_depth, 0; }
int pop_context() { return --context_depth, 0; }
int current_context(uint64_t* out) { return *out = context_depth > 0, 0; }
int allocate(void** out, size_t size) {
  return size >> 40 ? kOutOfMemory : posix_memalign(out, 256, size);
}
int copy(void* to, const void* from, size_t size) { return memcpy(to, from, size), 0; }
int fill(void* to, unsigned char byte, size_t size) { return memset(to, byte, size), 0; }
int elapsed(float* out) { return *out = 0.25f, 0; }
int memory(size_t* available, size_t* total) { return *available = *total = 1ul << 33, 0; }
int release(void* address) { return free(address), 0; }

int attribute(int* out, int which) {
  static const std::map<int, int> kH100{{13, 1980000},  {16, 132}, {36, 2619000}, {37, 5120},
                                        {38, 50 << 20}, {75, 9},   {76, 0}};
  return *out = kH100.at(which), 0;
}

template <class Value>
Value read(const char* place) {
  Value value;
  return memcpy(&value, place, sizeof value), value;
}

// A kernel's .nv.info section is a list of attributes, of which one kind describes a parameter.
std::vector<size_t> parameter_bytes(std::string_view info) {
  constexpr char kSized = 4, kParameter = 0x17;
  std::vector<size_t> sizes;
  for (size_t at = 0; at < info.size();) {
    if (info[at] == kSized && info[at + 1] == kParameter) {
      const size_t ordinal = read<uint16_t>(&info[at + 8]);
      if (ordinal >= sizes.size()) sizes.resize(ordinal + 1);
      sizes[ordinal] = read<uint32_t>(&info[at + 12]) >> 18;
    }
    at += 4 + (info[at] == kSized ? read<uint16_t>(&info[at + 2]) : 0);
  }
  return sizes;
}

int load_module(Module** out, const char* image) {
  if (!context_depth) return kInvalidContext;
  if (memcmp(image, ELFMAG, SELFMAG)) return kInvalidImage;
  const auto header = read<Elf64_Ehdr>(image);
  const auto section = [&](int index) {
    return read<Elf64_Shdr>(image + header.e_shoff + index * header.e_shentsize);
  };
  const size_t hash = std::hash<std::string_view>()({image, header.e_shoff});
  constexpr std::string_view kPrefix = ".nv.info.";
  *out = new Module;
  for (int index = 0; index < header.e_shnum; ++index) {
    const Elf64_Shdr info = section(index);
    const std::string title = image + section(header.e_shstrndx).sh_offset + info.sh_name;
    if (title.rfind(kPrefix, 0) != 0) continue;
    const std::string name = title.substr(kPrefix.size());
    (*out)->functions[name] = {name, hash, parameter_bytes({image + info.sh_offset, info.sh_size})};
  }
  return 0;
}

int function(Function** out, Module* module, const char* name) {
  const auto found = module->functions.find(name);
  return found == module->functions.end() ? kNotFound : (*out = &found->second, 0);
}

int set_attribute(Function* function, int which, unsigned value) {
  if (which != kMaxDynamicSharedBytes || value > 227 << 10) return kInvalidValue;
  return function->shared_limit = value, 0;
}

int resident_clusters(int* out, const Function* function, const Config* config) {
  return config->shared > function->shared_limit ? kInvalidValue : (*out = 30, 0);
}

int replace_address(TensorMap* map, uint64_t address) {
  if (!context_depth) return kInvalidContext;
  return !address || address % 16 ? kInvalidValue : (map->address = address, 0);
}

int encode_tensor(TensorMap* map, int type, unsigned rank, uint64_t address, const uint64_t* sizes,
                  const uint64_t* stride_bytes, const uint32_t* element_strides, int interleave,
                  int swizzle, int promotion, int fill) {
  if (rank < 3 || rank > 5) return kInvalidValue;
  *map = {};
  map->rank = rank, map->type = type, map->interleave = interleave, map->swizzle = swizzle;
  map->promotion = promotion, map->fill = fill;
  for (unsigned i = 0; i < rank; ++i) {
    if (!sizes[i] || sizes[i] > 1ul << 32) return kInvalidValue;
    if (!element_strides[i] || element_strides[i] > 8) return kInvalidValue;
    if (i && (stride_bytes[i - 1] % 16 || stride_bytes[i - 1] >> 40)) return kInvalidValue;
    map->sizes[i] = sizes[i], map->element_strides[i] = element_strides[i];
    if (i) map->stride_bytes[i - 1] = stride_bytes[i - 1];
  }
  return replace_address(map, address);
}

int encode(TensorMap* map, int type, unsigned rank, uint64_t address, const uint64_t* sizes,
           const uint64_t* stride_bytes, const uint32_t* box, const uint32_t* element_strides,
           int interleave, int swizzle, int promotion, int fill) {
  if (const int status = encode_tensor(map, type, rank, address, sizes, stride_bytes,
                                       element_strides, interleave, swizzle, promotion, fill)) {
    return status;
  }
  for (unsigned i = 0; i < rank; ++i) {
    if (!box[i] || box[i] > 256) return kInvalidValue;
    map->box[i] = box[i];
  }
  return 0;
}

int encode_im2col(TensorMap* map, int type, unsigned rank, uint64_t address, const uint64_t* sizes,
                  const uint64_t* stride_bytes, const int* lower, const int* upper,
                  uint32_t channels, uint32_t pixels, const uint32_t* element_strides,
                  int interleave, int swizzle, int promotion, int fill) {
  if (const int status = encode_tensor(map, type, rank, address, sizes, stride_bytes,
                                       element_strides, interleave, swizzle, promotion, fill)) {
    return status;
  }
  if (!channels || channels > 256 || !pixels || pixels > 1024) return kInvalidValue;
  map->im2col = 1, map->box[0] = channels, map->box[1] = pixels;
  for (unsigned i = 0; i + 2 < rank; ++i) map->lower[i] = lower[i], map->upper[i] = upper[i];
  return 0;
}

void print(const Config* config, const Function* function, uint64_t** arguments) {
  printf("{\"grid\": %u, \"threads\": %u, \"stream\": %lu", config->grid[0], config->block[0],
         config->stream);
  printf(", \"rows\": [%u, %u], \"layers\": [%u, %u], \"shared\": %u", config->grid[1],
         config->block[1], config->grid[2], config->block[2], config->shared);
  printf(", \"function\": \"%s\", \"image\": %zu", function->name.c_str(), function->image_hash);
  for (unsigned i = 0; i < config->count; ++i) {
    printf(", \"attribute%d\": %u", config->attributes[i].id, config->attributes[i].value[0]);
  }
  const std::vector<size_t>& sizes = function->parameter_bytes;
  if (sizes[0] == sizeof(TensorMap)) {
    for (int i = 0; i < 3; ++i) {
      const uint64_t* map = arguments[i];
      printf(", \"map%d\": [%lu, %lu, %lu]", i, map[0], map[1], map[2]);
    }
    printf(", \"output\": %lu", *arguments[4]);
  }
  printf(", \"arguments\": \"");
  for (size_t i = 0; i < sizes.size(); ++i) {
    const auto* bytes = reinterpret_cast<const unsigned char*>(arguments[i]);
    for (size_t j = 0; j < sizes[i]; ++j) printf(j || !i ? "%02x" : " %02x", bytes[j]);
  }
  printf("\"}\n");
}

int launch(const Config* config, const Function* function, uint64_t** arguments, void** extra) {
  if (!context_depth) return kInvalidContext;
  if (extra || !config->grid[0] || config->shared > function->shared_limit) return kInvalidValue;
  for (unsigned i = 0; i < config->count; ++i) {
    const auto& [id, value] = config->attributes[i];
    if (id == kClusterDimension && (config->grid[0] % value[0] || value[1] * value[2] != 1)) {
      return kInvalidValue;
    }
  }
  return quiet ? 0 : (print(config, function, arguments), fflush(stdout));
}

struct KernelNode {
  const Function* function;
  unsigned grid[3], block[3], shared;
  char** arguments;
};

// Nodes run in the order that they were added, and each must depend on the one before it.
struct Graph {
  struct Node {
    void set(const KernelNode& from) {
      kernel = from, arguments.clear();
      for (const size_t size : from.function->parameter_bytes) {
        arguments.emplace_back(from.arguments[arguments.size()], size);
      }
    }

    KernelNode kernel;
    std::vector<std::string> arguments;
    std::vector<Attribute> attributes;
    bool follows = false;
  };

  std::deque<Node> nodes;
  int number = 0, updates = 0;
};

struct Live {
  ~Live() {
    if (count) fprintf(stderr, "%d graphs were never destroyed\n", int(count)), _Exit(1);
  }

  std::atomic<int> count = 0;
} live;

int is_capturing(uint64_t stream, int* out) { return *out = stream == kCapturingStream, 0; }
int exchange_mode(int* mode) { return std::swap(*mode, capture_mode), 0; }
int create_graph(Graph** out) { return ++live.count, *out = new Graph, 0; }
int destroy_graph(Graph* graph) { return --live.count, delete graph, 0; }

int destroy_executable() {
  return capture_mode == kRelaxedCapture ? (--live.count, 0) : kCaptureUnsupported;
}

int stream_id(uint64_t stream, uint64_t* out) {
  static std::atomic<uint64_t> next = 1ul << 32;
  return *out = stream == kReusedStream ? next++ : stream, 0;
}

int add_node(Graph::Node** out, Graph* graph, void*, size_t, const KernelNode* kernel) {
  return (*out = &graph->nodes.emplace_back())->set(*kernel), 0;
}

int set_node_attribute(Graph::Node* node, int id, const unsigned* value) {
  return node->attributes.push_back({id, {value[0], value[1], value[2]}}), 0;
}

// The caller's capture. Its last node always follows another by a dependent launch's usual edge.
Graph captured;

int capture_info(uint64_t stream, int* status, void*, Graph** graph, void*** last, void*,
                 size_t* count) {
  static void* node = &node;
  *status = *count = stream == kCapturingStream;
  *graph = &captured;
  *last = &node;
  return 0;
}

int dependencies(void*, void*, unsigned char* edge, size_t* count) {
  edge[0] = edge[2] = *count = 1;
  return 0;
}

int add_edge(Graph* graph, Graph::Node** from, Graph::Node** to, const unsigned char* edge) {
  if (graph == &captured) return printf("{\"port\": %d, \"type\": %d}\n", edge[0], edge[2]) < 0;
  const auto& nodes = graph->nodes;
  if (*to != &nodes.back() || *from != &nodes[nodes.size() - 2]) return kInvalidValue;
  if (edge[0] == 1 && edge[2] == 1) (*to)->attributes.push_back({kDependent, {1}});
  return (*to)->follows = true, 0;
}

// The executable is the graph itself, which serves a program that destroys both together.
int instantiate(Graph** out, Graph* graph) {
  static std::atomic<int> count = 0;
  static std::atomic<const char*> first_status = getenv("STAND_IN_FIRST_GRAPH_STATUS");
  if (capture_mode != kRelaxedCapture) return kCaptureUnsupported;  // Some stream is capturing.
  if (const char* status = first_status.exchange(nullptr)) return atoi(status);
  return ++live.count, graph->number = ++count, *out = graph, 0;
}

int update_node(Graph* graph, Graph::Node* node, const KernelNode* kernel) {
  return ++graph->updates, node->set(*kernel), 0;
}

int launch_graph(Graph* graph, uint64_t stream) {
  if (stream == kCapturingStream) return kInvalidValue;
  if (!quiet) printf("{\"graph\": %d, \"updates\": %d}\n", graph->number, graph->updates);
  graph->updates = 0;
  for (auto& node : graph->nodes) {
    if (!node.follows && &node != &graph->nodes.front()) return kInvalidValue;
    Config config{{}, {}, node.kernel.shared, stream, node.attributes.data(), 0};
    memcpy(config.grid, node.kernel.grid, sizeof config.grid);
    memcpy(config.block, node.kernel.block, sizeof config.block);
    config.count = node.attributes.size();
    std::vector<uint64_t*> table;
    for (std::string& each : node.arguments) table.push_back((uint64_t*)each.data());
    if (const int status = launch(&config, node.kernel.function, table.data(), nullptr)) {
      return status;
    }
  }
  return 0;
}

}  // namespace

extern "C" int cuGetProcAddress_v2(const char* name, void** out, int version) {
  int own_version = 0;
  driver_version(&own_version);
  if (version > own_version) return *out = nullptr, kInvalidValue;
  static const std::map<std::string, void*> kFunctions{
      {"cuDriverGetVersion", (void*)driver_version},
      {"cuDeviceGetCount", (void*)give<1>},
      {"cuDeviceGetName", (void*)device_name},
      {"cuDeviceGetAttribute", (void*)attribute},
      {"cuDevicePrimaryCtxRetain", (void*)give_handle},
      {"cuGetErrorString", (void*)error_string},
      {"cuCtxPushCurrent", (void*)push_context},
      {"cuCtxPopCurrent", (void*)pop_context},
      {"cuCtxGetCurrent", (void*)current_context},
      {"cuMemAlloc", (void*)allocate},
      {"cuMemGetInfo", (void*)memory},
      {"cuMemFree", (void*)release},
      {"cuMemcpyHtoDAsync", (void*)copy},
      {"cuMemcpyDtoHAsync", (void*)copy},
      {"cuMemsetD8Async", (void*)fill},
      {"cuEventElapsedTime", (void*)elapsed},
      {"cuOccupancyMaxActiveClusters", (void*)resident_clusters},
      {"cuOccupancyMaxActiveBlocksPerMultiprocessor", (void*)give<3>},
      {"cuFuncSetAttribute", (void*)set_attribute},
      {"cuModuleLoadData", (void*)load_module},
      {"cuTensorMapEncodeTiled", (void*)encode},
      {"cuTensorMapEncodeIm2col", (void*)encode_im2col},
      {"cuTensorMapReplaceAddress", (void*)replace_address},
      {"cuModuleGetFunction", (void*)function},
      {"cuLaunchKernelEx", (void*)launch},
      {"cuStreamIsCapturing", (void*)is_capturing},
      {"cuStreamGetCaptureInfo", (void*)capture_info},
      {"cuGraphNodeGetDependencies", (void*)dependencies},
      {"cuStreamGetId", (void*)stream_id},
      {"cuGraphCreate", (void*)create_graph},
      {"cuGraphAddKernelNode", (void*)add_node},
      {"cuGraphKernelNodeSetAttribute", (void*)set_node_attribute},
      {"cuGraphAddDependencies", (void*)add_edge},
      {"cuGraphInstantiateWithFlags", (void*)instantiate},
      {"cuGraphExecKernelNodeSetParams", (void*)update_node},
      {"cuGraphLaunch", (void*)launch_graph},
      {"cuThreadExchangeStreamCaptureMode", (void*)exchange_mode},
      {"cuGraphExecDestroy", (void*)destroy_executable},
      {"cuGraphDestroy", (void*)destroy_graph},
  };
  const auto found = kFunctions.find(name);
  return *out = found == kFunctions.end() ? (void*)succeed : found->second, 0;
}

// Python looks these up by name. A test starts another capture by changing the id.
extern "C" {

uint64_t stand_in_capture_id = 1;

int cuStreamGetCaptureInfo_v3(uint64_t stream, int* status, uint64_t* id, Graph** graph) {
  *id = stand_in_capture_id;
  *graph = &captured;
  return is_capturing(stream, status);
}

int cuThreadExchangeStreamCaptureMode(int* mode) { return exchange_mode(mode); }
int cuUserObjectCreate(uint64_t* out) { return give_handle(out); }
int cuGraphRetainUserObject(Graph* graph) { return graph == &captured ? 0 : kInvalidValue; }

}  // extern "C"
