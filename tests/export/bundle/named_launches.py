"""Requests for named_probe.cpp on made-up addresses, and the launches that Python makes on them."""

import sys

from cktune.dispatch.ranking import Ranking
from cktune.dispatch.selection import Selector
from cktune.export.bundle.shapes import shape_of
from cktune.kernels.candidate import bind
from cktune.model.plan import ALIGNED, Slot
from cktune.runtime.discovery import open_device
from tests.export.bundle.probe_requests import STREAM

LOADS = 1, 4, 5, 100, 1024, 1025, 4097, 65_536


def address_of(slot, is_repacked=False):
    return (slot + 1 + 32 * is_repacked) << 40


def requests(problem, repacked_names):
    """For a bundle's only layer: each repacking, and then a call at each load."""
    slots = {operand.name: operand.slot for operand in problem.operands}
    given = " ".join(f"{name} {address_of(slot)}" for name, slot in slots.items())
    copies = {x: address_of(slots[x.removesuffix("_repacked")], True) for x in repacked_names}
    lines = [f"repack 0 1 {name} {given} workspace {copy}" for name, copy in copies.items()]
    given += "".join(f" {name} {copy}" for name, copy in copies.items())
    workspace = address_of(Slot.WORKSPACE)
    return lines + [f"call 0 {load} {given} workspace {workspace}" for load in LOADS]


def launch_from_python(path):
    """Prints what the probe does for those requests, between the stand-in driver's lines."""
    ranking, device = Ranking.load(path), open_device("cuda:0")
    selector, (tuned,) = Selector(None, device.model.arch, device), ranking.problems
    for load in LOADS:
        problem = shape_of(tuned).at(load)
        kernel = selector.select(problem, ranking, libraries=False).kernel
        executable = bind(kernel, problem, device, ALIGNED)
        originals = list(map(address_of, range(problem.slot_count)))
        addresses = originals.copy()
        for repack in executable.repacks:
            addresses[repack.plan.slot] = address_of(repack.plan.slot, True)
            if load == LOADS[0]:
                repack.enqueue(originals, addresses[repack.plan.slot], STREAM)
                print(kernel.id, flush=True)
        executable(addresses, STREAM)
        print(kernel.id, flush=True)


if __name__ == "__main__":
    launch_from_python(sys.argv[1])
