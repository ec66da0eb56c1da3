// The checks of a call's operands. Python inspects an operand of a kind that is new, and words
// every refusal. A tensor like the last one that passed needs no second look.
#pragma once
#include <vector>

#include "launch/overlap.h"
#include "tensors.h"

namespace cktune::python {

struct Operand {
  Object checker;  // An _OperandChecker of cktune/runtime/operands.py.
  Py_ssize_t slot;
  std::uintptr_t element_bytes, alignment;
  launch::Extent extent;
  Signature last_passed = {};

  // Raises unless the operand fits.
  std::uintptr_t address_of(const Object& given, const Object& stream) {
    Signature signature;
    std::uintptr_t address = 0;
    const bool is_tensor = tensors.read(given, signature, address);
    if (is_tensor && signature == last_passed && address && address % element_bytes == 0) {
      return address;
    }
    static PyObject* const inspect = PyUnicode_InternFromString("inspect");
    const std::uintptr_t inspected =
        Object(
            PyObject_CallMethodObjArgs(checker.get(), inspect, given.get(), stream.get(), nullptr))
            .address();
    if (is_tensor && inspected == address) last_passed = signature;
    return inspected;
  }
};

struct Operands {
  std::vector<Operand> all;
  std::size_t result;  // Its place in `all`.
  Py_ssize_t slot_count;
};

// read(operands, stream): the address in each slot, and whether they are aligned as expected.
inline Object read_operands(const Call& call) {
  Operands& operands = call.state<Operands>();
  const Object given = call[0], stream = call[1];
  std::vector<std::uintptr_t> addresses(operands.slot_count);
  bool is_aligned = true;
  for (std::size_t place = 0; place < operands.all.size(); ++place) {
    Operand& operand = operands.all[place];
    addresses.at(operand.slot) = operand.address_of(given[place], stream);
    is_aligned = is_aligned && addresses[operand.slot] % operand.alignment == 0;
  }

  const Operand& result = operands.all.at(operands.result);
  for (const Operand& input : operands.all) {
    if (&input != &result && launch::overlaps(addresses[input.slot], input.extent,
                                              addresses[result.slot], result.extent)) {
      const Object name(PyUnicode_InternFromString("refuse_overlap"));
      return Object(PyObject_CallMethodObjArgs(input.checker.get(), name.get(), nullptr));
    }
  }

  const Object list(PyList_New(operands.slot_count));
  for (Py_ssize_t slot = 0; slot < operands.slot_count; ++slot) {
    PyList_SetItem(list.get(), slot, from_address(addresses[slot]).release());
  }
  return Object(PyTuple_Pack(2, list.get(), Object(PyBool_FromLong(is_aligned)).get()));
}

// operand_reader(checkers, the result's place among them, the number of slots) gives a `read`.
inline Object operand_reader(const Call& call) {
  const Object checkers = call[0];
  Operands operands{{}, std::size_t(call[1].integer()), Py_ssize_t(call[2].integer())};
  for (Py_ssize_t place = 0; place < checkers.size(); ++place) {
    const auto number = [&](const char* name) { return checkers[place].attribute(name).address(); };
    const launch::Extent extent{number("line"), number("pitch"), number("span")};
    operands.all.push_back({checkers[place], Py_ssize_t(number("slot")), number("element_bytes"),
                            number("alignment"), extent});
  }
  return closure<read_operands>("read", std::move(operands));
}

}  // namespace cktune::python
