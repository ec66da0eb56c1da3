// From a Launch of cktune/model/plan.py to a ReadyLaunch.
#pragma once
#include "launch/device.h"
#include "object.h"

namespace cktune::python {

constexpr int kMostSlots = 1024;

// Numbered as in cktune/runtime/launcher.py.
enum MemberKind { kScalar, kPointer, kTensorMap };

inline unsigned count_of(const Object& number) {
  const long long value = number.integer();
  if (value < 0 || value > UINT32_MAX) {
    throw launch::DeviceError("A launch cannot have a size of " + std::to_string(value) + ".");
  }
  return value;
}

inline int slot_of(const Object& member) {
  const unsigned slot = count_of(member.attribute("slot"));
  if (slot >= kMostSlots) throw launch::DeviceError("A launch has too many operands.");
  return slot;
}

inline launch::PlacedMap read_map(const Object& recipe, std::size_t place) {
  launch::PlacedMap map;
  map.place = place;
  map.slot = slot_of(recipe);
  map.element_bytes = recipe.attribute("element_bytes").integer();
  map.swizzle_bytes = recipe.attribute("swizzle_bytes").integer();
  map.offset = recipe.attribute("offset").integer();
  map.tf32 = recipe.attribute("tf32").is_true();
  map.sizes = recipe.attribute("sizes").numbers<std::uint64_t>();
  map.stride_bytes = recipe.attribute("stride_bytes").numbers<std::uint64_t>();
  map.box = recipe.attribute("box").numbers<std::uint32_t>();
  map.steps = recipe.attribute("steps").numbers<std::uint32_t>();
  if (const Object corners = recipe.attribute("corners"); corners.size()) {
    map.lower_corner = corners[0].numbers<int>();
    map.upper_corner = corners[1].numbers<int>();
  }
  return map;
}

// Each member is its kind, its size, and then its bytes, its Pointer or its TensorMap.
inline void add_argument(const Object& members, launch::ReadyLaunch& ready) {
  std::size_t largest = 1;
  for (Py_ssize_t i = 0; i < members.size(); ++i) {
    largest = std::max<std::size_t>(largest, members[i][1].integer());
  }
  ready.begin_argument(largest);
  for (Py_ssize_t i = 0; i < members.size(); ++i) {
    const Object member = members[i], value = member[2];
    const std::size_t size = member[1].integer(), place = ready.add_member(size);
    switch (member[0].integer()) {
      case kScalar:
        value.bytes().copy(&ready.bytes[place], size);
        break;
      case kPointer:
        ready.pointers.push_back({place, slot_of(value), value.attribute("offset").integer()});
        break;
      case kTensorMap:
        ready.maps.push_back(read_map(value, place));
    }
  }
  ready.end_argument(largest);
}

inline launch::ReadyLaunch read_launch(const Object& plan, const Object& entry,
                                       const Object& arguments) {
  const auto sizes = [&](const char* x, const char* yz) {
    const Object rest = plan.attribute(yz);
    return std::array{count_of(plan.attribute(x)), count_of(rest[0]), count_of(rest[1])};
  };
  launch::ReadyLaunch ready;
  ready.entry = entry.bytes();
  ready.blocks = sizes("blocks", "blocks_yz");
  ready.threads = sizes("threads", "threads_yz");
  ready.shared_bytes = count_of(plan.attribute("shared_bytes"));
  ready.cluster = count_of(plan.attribute("cluster"));
  ready.blocks_per_unit = count_of(plan.attribute("blocks_per_unit"));
  ready.dependent = plan.attribute("dependent").is_true();
  for (Py_ssize_t i = 0; i < arguments.size(); ++i) add_argument(arguments[i], ready);
  if (!ready.arguments_fit()) {
    throw launch::DeviceError(ready.entry + " takes more than 256 arguments, or 4,096 bytes.");
  }
  return ready;
}

}  // namespace cktune::python
