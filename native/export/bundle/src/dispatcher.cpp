// The dispatcher: loads a bundle, remembers each problem's choice, and checks a call's operands.
#include "cktune/dispatcher.h"

#include <deque>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "devices.h"
#include "fork_safety.h"
#include "selection.h"

namespace cktune {

using namespace bundle;

namespace {

constexpr std::size_t kWorkspaceAlignment = 256;
// A server meets new sizes for as long as it runs. A choice holds only host memory, and the driver
// copies a launch's arguments, so no graph or queued launch depends on it.
constexpr std::size_t kMostChoices = 1 << 16;

// A, B, C, the workspace, and A's and B's scales.
using Slots = std::array<std::uintptr_t, 6>;
using Key = std::array<Integer, 16>;

// The launcher's errors are no part of the public interface.
template <class Work>
void with_public_errors(Work work) {
  try {
    work();
  } catch (const launch::DeviceError& error) {
    throw Error(error.what());
  }
}

Key key_of(const Problem& p, Alignment alignment) {
  const auto bits = [](double value) {
    Integer same;
    std::memcpy(&same, &value, sizeof same);
    return same;
  };
  const auto type = [](std::optional<DataType> dtype) { return dtype ? Integer(*dtype) : -1; };
  // clang-format off
  return {p.m, p.n, p.k, p.batch, p.lda, p.ldb, p.ldc, bits(p.alpha), bits(p.beta),
          Integer(p.dtype), type(p.b_dtype), type(p.out_dtype), Integer(p.layout), Integer(p.scale),
          Integer(p.broadcast), Integer(alignment)};
  // clang-format on
}

struct KeyHash {
  std::size_t operator()(const Key& key) const {
    std::size_t hash = 0;
    for (const Integer field : key) hash = hash * 1000003 + field;
    return hash;
  }
};

void check_operands(const Slots& addresses, const Choice& choice, const Problem& problem) {
  const auto refuse = [&](const std::string& fault) {
    throw Error("The operands do not fit " + describe(problem) + ": " + fault + ".");
  };
  for (int slot = 0; slot < 3; ++slot) {
    if (!addresses[slot] || addresses[slot] & (choice.shape->element_bytes[slot] - 1)) {
      refuse(std::string(1, "ABC"[slot]) + " is null, or not aligned to an element");
    }
  }
  if (addresses[2] == addresses[0] || addresses[2] == addresses[1]) refuse("C is A or B");
  for (int slot = 0; slot < 2; ++slot) {
    if (launch::overlaps(addresses[slot], choice.extents[slot], addresses[2], choice.extents[2])) {
      refuse(std::string("C overlaps ") + "AB"[slot]);
    }
  }
  const std::uintptr_t a_scale = addresses[4], b_scale = addresses[5];
  if (problem.scale == Scale::kNone) {
    if (a_scale || b_scale) refuse("it has no scales, so set its `scale` or pass none");
  } else if (!a_scale || !b_scale || (a_scale | b_scale) % sizeof(float)) {
    refuse("it needs A's and B's scales, aligned to an element");
  }
}

void check_workspace(Workspace workspace, const Choice& choice, const Problem& problem,
                     Alignment alignment) {
  if (!choice.workspace_bytes) return;
  if (const std::size_t given = workspace.data ? workspace.bytes : 0;
      given < choice.workspace_bytes) {
    const bool misaligned = alignment == Alignment::kElement;
    throw Error(describe(problem) + " needs a workspace of " +
                std::to_string(choice.workspace_bytes) + " bytes, and has " +
                std::to_string(given) + ". Ask workspace_size" +
                (misaligned ? " with Alignment::kElement, since an operand is misaligned." : "."));
  }
  if (reinterpret_cast<std::uintptr_t>(workspace.data) % kWorkspaceAlignment) {
    throw Error("The workspace must be aligned to 256 bytes.");
  }
}

}  // namespace

class Dispatcher::State {
 public:
  State(const std::string& folder, int index, Launching launching)
      : contents(Reader(folder + "/contents.txt").contents()) {
    with_public_errors([&] {
      if (contents.backend == "cuda" || contents.backend == "hip") {
        auto gpu = open_gpu(contents, index, launching);
        for (const Code& code : contents.kernels)
          modules_.push_back(gpu->load(image_of(folder, code)));
        device = std::move(gpu);
      } else {
        check_cpu(contents, index);
        void* pool = load_library(folder, contents.thread_pools.at(0));
        device = std::make_unique<launch::CpuDevice>(pool, usable_cores());
        for (const Code& code : contents.kernels) modules_.push_back(load_library(folder, code));
      }
    });
  }

  // Shared, so that it outlives its place among the choices while a call is using it.
  std::shared_ptr<const Choice> choice(const Problem& problem, Alignment alignment) {
    const Key key = key_of(problem, alignment);
    {
      const std::shared_lock reading(choices_lock_);
      if (const auto known = choices_.find(key); known != choices_.end()) return known->second;
    }
    auto made = std::make_shared<Choice>(Selector(contents, problem, alignment).choose());
    with_public_errors([&] {
      const std::lock_guard binding(binding_lock_);
      for (ReadyLaunch& launch : made->launches) device->bind(modules_.at(made->kernel), launch);
    });
    const std::lock_guard writing(choices_lock_);
    const auto [place, is_new] = choices_.emplace(key, std::move(made));
    if (is_new) oldest_first_.push_back(key);
    if (oldest_first_.size() > kMostChoices) {
      choices_.erase(oldest_first_.front());
      oldest_first_.pop_front();
    }
    return place->second;
  }

  std::shared_ptr<const Choice> required(const Problem& problem, Alignment alignment) {
    auto found = choice(problem, alignment);
    if (found->reason.empty()) return found;
    const char* operands = alignment == Alignment::kElement ? " on misaligned operands" : "";
    throw NoKernelError("No kernel can run " + describe(problem) + operands + ": " + found->reason +
                        ".");
  }

  const Contents contents;
  std::unique_ptr<launch::Device> device;

 private:
  // A loader trusts the sizes in an image, and would read past the end of a truncated one.
  static std::string image_of(const std::string& folder, const Code& code) {
    const std::string path = folder + "/" + code.file;
    std::string image = read_file(path);
    if (checksum_of(image) != code.checksum) throw damaged(path);
    return image;
  }

  static void* load_library(const std::string& folder, const Code& code) {
    image_of(folder, code);  // Only to check it.
    const std::string path = folder + "/" + code.file;
    return launch::open_library({path.c_str()}, "Cannot load a kernel of the bundle.");
  }

  std::vector<void*> modules_;
  std::unordered_map<Key, std::shared_ptr<const Choice>, KeyHash> choices_;
  std::deque<Key> oldest_first_;  // The keys of choices_.
  ForkSafeMutex choices_lock_;
  ForkSafeMutex binding_lock_;
};

Dispatcher::Dispatcher(const std::string& folder, int device, Launching launching)
    : state_(std::make_unique<State>(folder, device, launching)) {}
Dispatcher::Dispatcher(Dispatcher&&) noexcept = default;
Dispatcher& Dispatcher::operator=(Dispatcher&&) noexcept = default;
Dispatcher::~Dispatcher() = default;

const std::string& Dispatcher::arch() const { return state_->contents.arch; }

std::vector<Problem> Dispatcher::problems() const {
  std::vector<Problem> tuned;
  for (const Shape& shape : state_->contents.shapes) {
    for (const Measured& point : shape.measured) {
      if (point.tuned) tuned.push_back(problem_of(shape, point));
    }
  }
  return tuned;
}

Selection Dispatcher::select_kernel(const Problem& problem, Alignment alignment) const {
  const auto choice = state_->choice(problem, alignment);
  if (!choice->reason.empty()) return {"", choice->reason};
  return {state_->contents.kernels[choice->kernel].id, ""};
}

std::size_t Dispatcher::workspace_size(const Problem& problem, Alignment alignment) const {
  // Operands that may be misaligned may also be aligned, and get another kernel.
  const std::size_t usual = state_->required(problem, Alignment::kFull)->workspace_bytes;
  return std::max(usual, state_->required(problem, alignment)->workspace_bytes);
}

void Dispatcher::run(const void* a, const void* b, void* c, const Problem& problem,
                     Workspace workspace, void* stream, Scales scales) const {
  const auto address = [](const void* data) { return reinterpret_cast<std::uintptr_t>(data); };
  const Slots addresses{address(a),        address(b),       address(c), address(workspace.data),
                        address(scales.a), address(scales.b)};
  Alignment alignment = Alignment::kFull;
  auto choice = state_->required(problem, alignment);
  check_operands(addresses, *choice, problem);
  if ((addresses[0] | addresses[1] | addresses[2]) % choice->alignment) {
    choice = state_->required(problem, alignment = Alignment::kElement);
  }
  check_workspace(workspace, *choice, problem, alignment);
  with_public_errors([&] { state_->device->run(choice->launches, addresses.data(), stream); });
}

}  // namespace cktune
