"""Running a part of each test's grid of parameters."""

from collections import defaultdict
from itertools import combinations
from zlib import crc32

GRIDS = {"values": 1, "pairs": 2, "full": None}  # how many parameters must meet in every combination of their values


def covering(items, grid, named=()):
    """Of each test, few cases that hold every such combination. Different tests get different cases."""
    by_test = defaultdict(list)
    for item in items:
        by_test[item.nodeid.partition("[")[0]].append(item)
    chosen = set()
    for test, cases in by_test.items():
        slow = None if grid == "full" or test in named else cases[0].get_closest_marker("slow")
        chosen.update(_cover(cases, GRIDS[grid])[: slow and slow.kwargs.get("cases", 0)])
    return chosen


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
