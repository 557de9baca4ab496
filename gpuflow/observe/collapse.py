"""Merges a diagram's arithmetic into few boxes. Sync points, products and loops stay."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from graphlib import TopologicalSorter

from scipy.cluster.hierarchy import DisjointSet

from .diagram import Box


def collapsed(boxes: list[Box]) -> list[Box]:
    boxes = _without_constants(boxes)
    boxes = _merged(boxes, _scalar_states(boxes))
    boxes = _merged(boxes, _scalar_stages(boxes))
    return _without_bookkeeping(_merged(boxes, _expressions(boxes)))


def _without_bookkeeping(boxes: list[Box]) -> list[Box]:
    """Replaces the arrows back to a loop's scalars by a label, and hides step counters."""
    users, sizes = _users(boxes), Counter(box.loops for box in boxes)
    hidden: set[Box] = set()
    for state in (box for box in boxes if box.kind == "scalar state"):
        ends, state.next_from = state.next_from, []
        for end in ends:
            end.details = list(dict.fromkeys([*end.details, "to the state"]))
        counters = [x for x in ends if x.kind == "scalar" and x.sources == [state] and not users[x]]
        only_counts = set(counters) == {*ends, *users[state]} and not state.sources
        if only_counts and sizes[state.loops] > 1 + len(counters):
            hidden.update([state, *counters])
    return [box for box in boxes if box not in hidden]


def _without_constants(boxes: list[Box]) -> list[Box]:
    """Merges Python's scalars, and arithmetic on them alone, into one box with few arrows."""
    constants = [box for box in boxes if box.kind == "constant"]
    if len(constants) < 2:
        return boxes
    hidden = set(constants)
    for box in boxes:
        if box.kind == "scalar" and not box.loops and hidden.issuperset(box.sources):
            hidden.add(box)
    wanted = [s for box in boxes if box.kind == "sync" for s in box.sources]
    while wanted:  # what a sync point is given keeps its arithmetic
        if (box := wanted.pop()) in hidden and box.kind == "scalar":
            hidden.remove(box)
            wanted += box.sources
    together = Box("constant", ["sync in"], [f"{len(constants)} scalars"])
    for box in boxes:
        kept = [source for source in box.sources if source not in hidden]
        is_orphan = box.sources and not kept and box.kind in ("scalar", "sync")
        box.sources = [together] if is_orphan else kept
        box.next_from = [source for source in box.next_from if source not in hidden]
    return [together, *(box for box in boxes if box not in hidden)]


def _scalar_states(boxes: list[Box]) -> dict[Box, Box]:
    last = {box.loops: box for box in boxes if box.kind == "scalar state"}
    return {box: last[box.loops] for box in boxes if box.kind == "scalar state"}


def _scalar_stages(boxes: list[Box]) -> dict[Box, Box]:
    """Groups the connected scalars that are equally deep, which can merge without a cycle."""
    stage: dict[Box, int] = {}
    for box in boxes:
        stage[box] = max((stage[s] + (not _are_kin(s, box)) for s in box.sources), default=0)
    users, final = _users(boxes), max(stage.values())
    scalars = [box for box in boxes if box.kind == "scalar"]
    for box in reversed(scalars):  # as late as can be, to join the arithmetic that follows
        latest = (stage[user] - (not _are_kin(box, user)) for user in users[box])
        stage[box] = min(latest, default=final)
    groups = DisjointSet(scalars)
    for box in scalars:
        for source in box.sources:
            if _are_kin(source, box) and stage[source] == stage[box]:
                groups.merge(source, box)
    last = {groups[box]: box for box in scalars}
    return {box: last[groups[box]] for box in scalars}


def _are_kin(a: Box, b: Box) -> bool:
    return a.kind == b.kind == "scalar" and (a.loops, a.loops_begun) == (b.loops, b.loops_begun)


def _expressions(boxes: list[Box]) -> dict[Box, Box]:
    """Maps each elementwise box to the expression or reduction that alone uses it."""
    users, ends = _users(boxes), {end for box in boxes for end in box.next_from}
    root: dict[Box, Box] = {}
    for box in reversed(boxes):
        roots = {root.get(user, user) for user in users[box]}
        if box.kind == "map" and len(roots) == 1 and box not in ends:
            (user,) = roots
            if user.kind in ("map", "reduction") and user.loops == box.loops:
                root[box] = user
    return root


def _users(boxes: list[Box]) -> dict[Box, list[Box]]:
    users = defaultdict(list)
    for box in boxes:
        for source in box.sources:
            users[source].append(box)
    return users


def _merged(boxes: list[Box], into: Mapping[Box, Box]) -> list[Box]:
    """Merges groups of boxes. `into` maps each member to the box that stands for its group."""
    members = defaultdict(list)
    for box in boxes:
        members[into.get(box, box)].append(box)

    def others(sources: Iterable[Box], own: Box) -> list[Box]:
        return [s for s in dict.fromkeys(into.get(s, s) for s in sources) if s is not own]

    for box, group in members.items():
        box.names = [name for member in group for name in member.names]
        box.sources = others((s for member in group for s in member.sources), box)
        box.next_from = others((s for member in group for s in member.next_from), box)
        if len(group) > 1 and box.kind == "scalar state":
            box.names, box.details = ["state"], [f"{len(group)} scalars"]
        elif len(group) > 1 and box.kind == "scalar":
            box.details = []
    ordered = TopologicalSorter({box: box.sources for box in members})
    return list(ordered.static_order())
