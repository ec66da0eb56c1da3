"""The part of a ranking that CK's own dispatcher can run, under CK's identifiers."""

from dataclasses import replace

from cktune.dispatch.heuristic import Library, Model
from cktune.dispatch.ranking import Ranking
from cktune.dispatch.terms import Machine, Traits
from cktune.model.problem_base import Variant
from cktune.model.records import TILE_ENGINE
from cktune.providers.ck.instance import Instance
from cktune.providers.registry import resolve


def of_ck_instances(ranking: Ranking) -> Ranking | None:
    """None if the `ck` provider has no kernel in it. Times from tile_engine are CK's too.

    For other sizes, the analytic model orders the instances that the ranking holds.
    """
    device, entries, has_instances = ranking.device, [], False
    traits: dict[Variant, dict[str, Traits]] = {}
    for entry in ranking.entries.values():
        times_us = entry.without_libraries if entry.method == TILE_ENGINE else {}
        for name, time in entry.times_us.items():
            if isinstance(instance := resolve(name, device.arch), Instance):
                times_us[instance.key.ck_identifier] = time
                has_instances = True
        if times_us:
            entries.append(replace(entry, times_us=times_us))
            known = traits.setdefault(entry.problem.variant, {})
            known |= {name: Traits.of_name(name, device.arch) for name in times_us}
    if not has_instances:
        return None
    libraries = {}
    for variant, kernels in traits.items():
        machine = Machine.of(device.arch, variant.dtype, device.compute_units)
        libraries[variant] = Library.of(machine, kernels, device.arch)
    return Ranking(device, entries, Model(libraries))
