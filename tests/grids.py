"""Running a part of each test's grid of parameters."""

from collections import defaultdict
from hashlib import sha256
from itertools import combinations
from zlib import crc32

from tests.toy_families import HYBRIDS, RELATIVES

GRIDS = {"values": 1, "pairs": 2, "full": None}  # how many parameters must meet in every combination of their values
FAMILIES = 2  # that a test meets under `values`, unless it is marked `every_family` or names its own


def covering(items, grid, named=()):
    """Of each test, few cases that hold every such combination. Different tests get different cases."""
    by_test, of_relatives = defaultdict(list), defaultdict(list)
    for item in items:
        test, family = item.nodeid.partition("[")[0], _relative(item)
        (of_relatives[test, family] if family else by_test[test]).append(item)
    chosen = {case for (_, family), cases in of_relatives.items() for case in _of_relative(cases, family, grid)}
    for test, cases in by_test.items():
        slow = None if grid == "full" or test in named else cases[0].get_closest_marker("slow")
        cases = _in_few_families(test, cases) if grid == "values" and test not in named else cases
        chosen.update(_cover(cases, GRIDS[grid])[: slow and slow.kwargs.get("cases", 1)])
    return chosen


def _family(item):
    """The case's family, unless the test has asked for it by name."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    is_named = any(mark.args[0] == "toy" for mark in item.iter_markers("parametrize"))
    return None if is_named else params.get("toy", params.get("stock_toy"))


def _relative(item):
    return family if (family := _family(item)) in RELATIVES else None


def _in_few_families(test, cases):
    """Different tests get different ones."""
    if cases[0].get_closest_marker("every_family"):
        return cases
    families = sorted({*map(_family, cases)}, key=lambda family: sha256(f"{test}{family}".encode()).digest())
    return [case for case in cases if _family(case) in families[:FAMILIES]]


def _of_relative(cases, family, grid):
    """Short of the full grid, one case, which is not a skipped one."""
    marked = cases[0].get_closest_marker
    if not marked("every_family") or (marked("full_attention") and family in HYBRIDS):
        return []
    if grid == "full":
        return cases
    cases = [case for case in cases if not (marked("slow") or case.callspec.params.get("renumber"))]
    return sorted(cases, key=lambda case: crc32(case.nodeid.encode()))[:1]


def _cover(cases, strength):
    if strength is None or len(cases) == 1:
        return cases
    cases = sorted(cases, key=lambda case: crc32(case.nodeid.encode()))
    values = {case: [(name, id(value)) for name, value in case.callspec.params.items()] for case in cases}
    missing = {case: set(combinations(own, min(strength, len(own)))) for case, own in values.items()}
    chosen = []
    while missing[best := max(cases, key=lambda case: len(missing[case]))]:
        chosen.append(best)
        covered = missing[best]
        missing = {case: own - covered for case, own in missing.items()}
    return chosen
