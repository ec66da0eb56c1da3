// From the operands that a caller names to the addresses of a plan's slots.
#pragma once
#include <array>
#include <string>

#include "selection.h"

namespace cktune::bundle {

constexpr int kWorkspaceSlot = 3;
using NamedSlots = std::array<std::uintptr_t, 64>;  // As _MOST_SLOTS, in export/bundle/layers.py.

// Returns the fault, or an empty text. A slot that is not given stays null.
inline std::string place_operands(const Layer& layer, const Operands& given, NamedSlots& slots) {
  for (const Operand& operand : given) {
    const auto known = std::find_if(layer.operands.begin(), layer.operands.end(),
                                    [&](const NamedOperand& x) { return x.name == operand.name; });
    if (known == layer.operands.end()) return std::string(operand.name) + " is unknown";
    const auto address = reinterpret_cast<std::uintptr_t>(operand.data);
    if (slots.at(known->slot)) return known->name + " is given twice";
    if (address % known->element_bytes) {
      return known->name + " is not aligned to " + std::to_string(known->element_bytes) + " bytes";
    }
    slots.at(known->slot) = address;
  }
  return "";
}

// Whether the operand at `written` overlaps another that is given.
inline std::string why_overlapping(const Choice& choice, const NamedSlots& slots,
                                   std::size_t written) {
  const std::vector<NamedOperand>& operands = choice.layer->operands;
  for (std::size_t other = 0; other < operands.size(); ++other) {
    const std::uintptr_t address = slots[operands[other].slot];
    if (other != written && address &&
        launch::overlaps(address, choice.named_extents[other], slots[operands[written].slot],
                         choice.named_extents[written])) {
      return operands[written].name + " overlaps " + operands[other].name;
    }
  }
  return "";
}

inline std::uint64_t slots_used_by(const std::vector<ReadyLaunch>& launches) {
  std::uint64_t used = 0;
  for (const ReadyLaunch& launch : launches) {
    for (const auto& pointer : launch.pointers) used |= std::uint64_t{1} << pointer.slot;
    for (const auto& map : launch.maps) used |= std::uint64_t{1} << map.slot;
  }
  return used;
}

inline bool is_used(const NamedOperand& operand, std::uint64_t slots_used) {
  return slots_used >> operand.slot & 1;
}

// An operand that any load needs is asked for at every load, so that a lack shows at once.
inline std::string why_not_callable(const Choice& choice, const NamedSlots& slots) {
  for (const NamedOperand& operand : choice.layer->operands) {
    if (slots[operand.slot]) continue;
    if (operand.is_needed) {
      const bool is_copy = !operand.repack_launches.empty();
      return operand.name + " is missing" + (is_copy ? ". Make it once, with repack" : "");
    }
    if (is_used(operand, choice.slots_used)) {
      return operand.name + " is missing. The usual kernels do without it, but cannot take a " +
             "misaligned operand or this size";
    }
  }
  return why_overlapping(choice, slots, choice.layer->result);
}

// The bits that are set in any address to which the kernel's alignment applies.
inline std::uintptr_t vectorised_bits(const Choice& choice, const NamedSlots& slots) {
  std::uintptr_t bits = 0;
  for (const NamedOperand& operand : choice.layer->operands) {
    if (operand.is_vectorised && is_used(operand, choice.slots_used)) bits |= slots[operand.slot];
  }
  return bits;
}

// Whether a repacking's launches read an operand that is missing, or is not aligned for them.
inline std::string why_not_repackable(const Layer& layer, const std::vector<ReadyLaunch>& launches,
                                      const NamedSlots& slots, std::size_t alignment) {
  const std::uint64_t slots_used = slots_used_by(launches);
  for (const NamedOperand& operand : layer.operands) {
    if (!is_used(operand, slots_used)) continue;
    if (!slots[operand.slot]) return operand.name + " is missing";
    if (operand.is_vectorised && slots[operand.slot] % alignment) {
      return operand.name + " is not aligned to " + std::to_string(alignment) + " bytes";
    }
  }
  return "";
}

}  // namespace cktune::bundle
