// One launch for one problem: its formulas evaluated, and its arguments laid out but for addresses.
#pragma once
#include <algorithm>
#include <cstring>
#include <vector>

#include "contents.h"
#include "launch/ready_launch.h"

namespace cktune::bundle {

using launch::PlacedMap;
using launch::ReadyLaunch;

class LaunchBuilder {
 public:
  LaunchBuilder(const Contents& contents, const Evaluation& values)
      : contents_(contents), values_(values) {}

  ReadyLaunch build(const Launch& launch) const {
    ReadyLaunch ready;
    ready.entry = launch.entry;
    for (int axis = 0; axis < 3; ++axis) {
      ready.blocks[axis] = count(launch.blocks[axis]);
      ready.threads[axis] = count(launch.threads[axis]);
    }
    ready.shared_bytes = count(launch.shared_bytes);
    ready.cluster = count(launch.cluster);
    ready.blocks_per_unit = count(launch.blocks_per_unit);
    ready.dependent = values_.integer(launch.dependent);
    for (const Index argument : launch.arguments) add(contents_.arguments.at(argument), ready);
    if (!ready.arguments_fit()) throw Overflow{};
    return ready;
  }

 private:
  unsigned count(Index formula) const {
    const Integer value = values_.integer(formula);
    return 0 <= value && value <= UINT32_MAX ? unsigned(value) : throw Overflow{};
  }

  void add(const std::vector<Member>& members, ReadyLaunch& ready) const {
    Index largest = 1;
    for (const Member& member : members) largest = std::max(largest, member.bytes);
    ready.begin_argument(largest);
    for (const Member& member : members) {
      const std::size_t place = ready.add_member(member.bytes);
      if (member.kind == Member::Kind::kPointer) {
        ready.pointers.push_back({place, member.value, 0});
      } else if (member.kind == Member::Kind::kPlace) {
        const Place& target = contents_.places.at(member.value);
        ready.pointers.push_back({place, target.slot, values_.integer(target.offset)});
      } else if (member.kind == Member::Kind::kTensorMap) {
        ready.maps.push_back(placed(contents_.tensor_maps.at(member.value), place));
      } else {
        write_scalar(member, &ready.bytes[place]);
      }
    }
    ready.end_argument(largest);
  }

  void write_scalar(const Member& member, char* to) const {
    if (member.kind == Member::Kind::kReal) {
      const double value = values_.real(member.value);
      const float narrow = float(value);
      std::memcpy(to, member.bytes == 4 ? static_cast<const void*>(&narrow) : &value, member.bytes);
      return;
    }
    const Integer value = values_.integer(member.value);
    const bool is_signed = member.kind == Member::Kind::kSigned;
    const Integer excess = value >> std::min(8 * member.bytes - is_signed, 63);
    if (excess != 0 && !(is_signed && excess == -1)) throw Overflow{};
    std::memcpy(to, &value, member.bytes);  // Every host of cktune's is little-endian.
  }

  PlacedMap placed(const TensorMap& recipe, std::size_t place) const {
    PlacedMap map;
    map.place = place;
    map.slot = recipe.slot;
    map.element_bytes = values_.integer(recipe.element_bytes);
    map.swizzle_bytes = values_.integer(recipe.swizzle_bytes);
    map.offset = values_.integer(recipe.offset);
    map.tf32 = values_.integer(recipe.tf32);
    for (const Index size : recipe.sizes) map.sizes.push_back(values_.integer(size));
    for (const Index step : recipe.stride_bytes) map.stride_bytes.push_back(values_.integer(step));
    for (const Index side : recipe.box) map.box.push_back(count(side));
    return map;
  }

  const Contents& contents_;
  const Evaluation& values_;
};

}  // namespace cktune::bundle
