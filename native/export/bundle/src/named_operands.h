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

inline std::string why_not_callable(const Choice& choice, const NamedSlots& slots) {
  const std::vector<NamedOperand>& operands = choice.layer->operands;
  for (const NamedOperand& operand : operands) {
    if (!operand.is_needed || slots[operand.slot]) continue;
    const bool is_copy = !operand.repack_launches.empty();
    return operand.name + " is missing" + (is_copy ? ". Make it once, with repack" : "");
  }
  return why_overlapping(choice, slots, choice.layer->result);
}

// The bits that are set in any address to which a kernel's alignment applies.
inline std::uintptr_t vectorised_bits(const Layer& layer, const NamedSlots& slots) {
  std::uintptr_t bits = 0;
  for (const NamedOperand& operand : layer.operands) {
    if (operand.is_vectorised && operand.is_needed) bits |= slots[operand.slot];
  }
  return bits;
}

// Whether a repacking's launches read an operand that is missing, or is not aligned for them.
inline std::string why_not_repackable(const Layer& layer, const std::vector<ReadyLaunch>& launches,
                                      const NamedSlots& slots, std::size_t alignment) {
  for (const NamedOperand& operand : layer.operands) {
    const auto names_it = [&](const auto& argument) { return argument.slot == operand.slot; };
    const bool is_read = std::any_of(launches.begin(), launches.end(), [&](const ReadyLaunch& x) {
      return std::any_of(x.pointers.begin(), x.pointers.end(), names_it) ||
             std::any_of(x.maps.begin(), x.maps.end(), names_it);
    });
    if (is_read && !slots[operand.slot]) return operand.name + " is missing";
    if (is_read && operand.is_vectorised && slots[operand.slot] % alignment) {
      return operand.name + " is not aligned to " + std::to_string(alignment) + " bytes";
    }
  }
  return "";
}

}  // namespace cktune::bundle
