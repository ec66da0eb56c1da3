// The dispatcher: loads a bundle, remembers each problem's choice, and checks a call's operands.
#include "cktune/dispatcher.h"

#include <deque>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "devices.h"
#include "fork_safety.h"
#include "named_operands.h"
#include "named_problems.h"

namespace cktune {

using namespace bundle;

namespace {

constexpr std::size_t kWorkspaceAlignment = 256;
// A server meets new sizes for as long as it runs. A choice holds only host memory, and the driver
// copies a launch's arguments, so no graph or queued launch depends on it.
constexpr std::size_t kMostChoices = 1 << 16;

// A, B, C, the workspace, and A's and B's scales.
using Slots = std::array<std::uintptr_t, 6>;
using Key = std::array<Integer, 20>;

// The launcher's errors are no part of the public interface.
template <class Work>
void with_public_errors(Work work) {
  try {
    work();
  } catch (const launch::DeviceError& error) {
    throw Error(error.what());
  }
}

template <class Field>
Integer number_of(const Field& field) {
  if constexpr (std::is_floating_point_v<Field>) {
    Integer bits;
    std::memcpy(&bits, &field, sizeof bits);
    return bits;
  } else if constexpr (std::is_scalar_v<Field>) {
    return Integer(field);
  } else {
    return field ? Integer(*field) : -1;
  }
}

template <class P>
Key key_of(const P& problem, Alignment alignment) {
  const auto [alpha, beta] = scalars_of(problem);
  const Integer operation = kIs<P, Problem> ? 0 : kIs<P, MoeProblem> ? 1 : 2;
  Key key{operation, Integer(alignment), number_of(alpha), number_of(beta)};
  std::size_t place = 4;
  visit_fields(problem,
               [&](const char*, const auto& field) { key.at(place++) = number_of(field); });
  return key;
}

template <class P>
bool has_named_operands(const P& problem) {
  if constexpr (kIs<P, Problem>) return is_quantised(problem);
  return true;
}

template <class P>
std::string description(const P& problem) {
  if constexpr (kIs<P, Problem>) {
    if (!is_quantised(problem)) return describe(problem);
  }
  return spelt(problem);
}

template <class P>
void refuse_if(const std::string& fault, const P& problem) {
  if (!fault.empty())
    throw Error("The operands do not fit " + description(problem) + ": " + fault + ".");
}

struct KeyHash {
  std::size_t operator()(const Key& key) const {
    std::size_t hash = 0;
    for (const Integer field : key) hash = hash * 1000003 + field;
    return hash;
  }
};

void check_operands(const Slots& addresses, const Choice& choice, const Problem& problem) {
  const auto refuse = [&](const std::string& fault) { refuse_if(fault, problem); };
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

template <class P>
void check_workspace(Workspace workspace, const Choice& choice, const P& problem,
                     Alignment alignment) {
  if (!choice.workspace_bytes) return;
  if (const std::size_t given = workspace.data ? workspace.bytes : 0;
      given < choice.workspace_bytes) {
    const bool misaligned = alignment == Alignment::kElement;
    throw Error(description(problem) + " needs a workspace of " +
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
  template <class P>
  std::shared_ptr<const Choice> choice(const P& problem, Alignment alignment) {
    const Key key = key_of(problem, alignment);
    {
      const std::shared_lock reading(choices_lock_);
      if (const auto known = choices_.find(key); known != choices_.end()) return known->second;
    }
    auto made = std::make_shared<Choice>(choose(problem, alignment));
    bind(made->kernel, made->launches);
    const std::lock_guard writing(choices_lock_);
    const auto [place, is_new] = choices_.emplace(key, std::move(made));
    if (is_new) oldest_first_.push_back(key);
    if (oldest_first_.size() > kMostChoices) {
      choices_.erase(oldest_first_.front());
      oldest_first_.pop_front();
    }
    return place->second;
  }

  template <class P>
  std::shared_ptr<const Choice> required(const P& problem, Alignment alignment) {
    auto found = choice(problem, alignment);
    if (found->reason.empty()) return found;
    const char* operands = alignment == Alignment::kElement ? " on misaligned operands" : "";
    throw NoKernelError("No kernel can run " + description(problem) + operands + ": " +
                        found->reason + ".");
  }

  template <class P>
  std::shared_ptr<const Choice> required_by_name(const P& problem) {
    if (has_named_operands(problem)) return required(problem, Alignment::kFull);
    throw Error(description(problem) + " has no named operands. Give it to run.");
  }

  template <class P>
  Selection selection(const P& problem, Alignment alignment) {
    const auto found = choice(problem, alignment);
    if (!found->reason.empty()) return {"", found->reason};
    return {contents.kernels[found->kernel].id, ""};
  }

  // Operands that may be misaligned may also be aligned, and get another kernel.
  template <class P>
  std::size_t workspace_size(const P& problem, Alignment alignment) {
    const std::size_t usual = required(problem, Alignment::kFull)->workspace_bytes;
    return std::max(usual, required(problem, alignment)->workspace_bytes);
  }

  template <class P>
  void call(const P& problem, const Operands& operands, Workspace workspace, void* stream) {
    Alignment alignment = Alignment::kFull;
    auto found = required_by_name(problem);
    NamedSlots slots{};
    refuse_if(place_operands(*found->layer, operands, slots), problem);
    refuse_if(why_not_callable(*found, slots), problem);
    if (vectorised_bits(*found, slots) % found->alignment) {
      found = required(problem, alignment = Alignment::kElement);
      refuse_if(why_not_callable(*found, slots), problem);
    }
    check_workspace(workspace, *found, problem, alignment);
    slots[kWorkspaceSlot] = reinterpret_cast<std::uintptr_t>(workspace.data);
    with_public_errors([&] { device->run(found->launches, slots.data(), stream); });
  }

  template <class P>
  void repack(const P& problem, Operands given, std::string_view name, void* copy, void* stream) {
    const auto found = required_by_name(problem);
    const std::vector<NamedOperand>& operands = found->layer->operands;
    const auto made = std::find_if(operands.begin(), operands.end(), [&](const NamedOperand& x) {
      return x.name == name && !x.repack_launches.empty();
    });
    if (made == operands.end()) refuse_if(std::string(name) + " is no repacked operand", problem);
    if (!copy) refuse_if(made->name + " is null", problem);
    given.push_back({name, copy});
    NamedSlots slots{};
    refuse_if(place_operands(*found->layer, given, slots), problem);
    refuse_if(why_overlapping(*found, slots, made - operands.begin()), problem);

    const Evaluation values(contents.formulas, load_of(problem), 1, 0);
    std::vector<ReadyLaunch> launches;
    for (const Index launch : made->repack_launches) {
      launches.push_back(LaunchBuilder(contents, values).build(contents.launches.at(launch)));
    }
    refuse_if(why_not_repackable(*found->layer, launches, slots, made->repack_alignment), problem);
    bind(made->repack_kernel, launches);
    slots[kWorkspaceSlot] = slots[made->slot];
    with_public_errors([&] { device->run(launches, slots.data(), stream); });
  }

  const Contents contents;
  std::unique_ptr<launch::Device> device;

 private:
  template <class P>
  Choice choose(const P& problem, Alignment alignment) const {
    if constexpr (kIs<P, Problem>) {
      if (!is_quantised(problem)) return Selector(contents, problem, alignment).choose();
    }
    return choose_for_layer(contents, problem, alignment);
  }

  void bind(Index kernel, std::vector<ReadyLaunch>& launches) {
    with_public_errors([&] {
      const std::lock_guard binding(binding_lock_);
      for (ReadyLaunch& launch : launches) device->bind(modules_.at(kernel), launch);
    });
  }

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
  return state_->selection(problem, alignment);
}

std::size_t Dispatcher::workspace_size(const Problem& problem, Alignment alignment) const {
  return state_->workspace_size(problem, alignment);
}

void Dispatcher::run(const void* a, const void* b, void* c, const Problem& problem,
                     Workspace workspace, void* stream, Scales scales) const {
  const auto address = [](const void* data) { return reinterpret_cast<std::uintptr_t>(data); };
  const Slots addresses{address(a),        address(b),       address(c), address(workspace.data),
                        address(scales.a), address(scales.b)};
  if (is_quantised(problem)) {
    throw Error(spelt(problem) + " is quantised, so give its operands by name, to call.");
  }
  Alignment alignment = Alignment::kFull;
  auto choice = state_->required(problem, alignment);
  check_operands(addresses, *choice, problem);
  if ((addresses[0] | addresses[1] | addresses[2]) % choice->alignment) {
    choice = state_->required(problem, alignment = Alignment::kElement);
  }
  check_workspace(workspace, *choice, problem, alignment);
  with_public_errors([&] { state_->device->run(choice->launches, addresses.data(), stream); });
}

std::vector<CallProblem> Dispatcher::call_problems() const {
  std::vector<CallProblem> tuned;
  for (const Layer& layer : state_->contents.layers) {
    for (const Measured& point : layer.measured) {
      if (!point.tuned) continue;
      if (auto gemm = problem_of<Problem>(layer, point.m)) {
        gemm->alpha = point.alpha;
        gemm->beta = point.beta;
        tuned.push_back(*gemm);
      }
      if (auto grouped = problem_of<GroupedProblem>(layer, point.m)) tuned.push_back(*grouped);
      if (auto experts = problem_of<MoeProblem>(layer, point.m)) tuned.push_back(*experts);
    }
  }
  return tuned;
}

Selection Dispatcher::select_kernel(const CallProblem& problem, Alignment alignment) const {
  return std::visit([&](const auto& own) { return state_->selection(own, alignment); }, problem);
}

std::size_t Dispatcher::workspace_size(const CallProblem& problem, Alignment alignment) const {
  return std::visit([&](const auto& own) { return state_->workspace_size(own, alignment); },
                    problem);
}

std::vector<OperandInfo> Dispatcher::operands(const CallProblem& problem) const {
  const auto choice =
      std::visit([&](const auto& own) { return state_->required_by_name(own); }, problem);
  std::vector<OperandInfo> needed;
  for (std::size_t i = 0; i < choice->named_extents.size(); ++i) {
    const NamedOperand& operand = choice->layer->operands[i];
    if (!operand.is_needed) continue;
    needed.push_back(
        {operand.name, choice->named_extents[i].span, !operand.repack_launches.empty()});
  }
  return needed;
}

void Dispatcher::repack(const CallProblem& problem, const Operands& constants,
                        std::string_view name, void* copy, void* stream) const {
  std::visit([&](const auto& own) { state_->repack(own, constants, name, copy, stream); }, problem);
}

void Dispatcher::call(const CallProblem& problem, const Operands& operands, Workspace workspace,
                      void* stream) const {
  std::visit([&](const auto& own) { state_->call(own, operands, workspace, stream); }, problem);
}

}  // namespace cktune
