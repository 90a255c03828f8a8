"""Finding the stored answer to each request, wherever either now stands in its file."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from .request_file import Request

Record = dict[str, object]  # a line of the answers


class Stored(NamedTuple):
    """An answer. `digest` is `Request.digest`, which older lines lack; `digest_with_id` is in all."""

    record: Record
    digest: str | None
    digest_with_id: str

    @property
    def id_as_json(self) -> str:
        return json.dumps(self.record.get("id"), sort_keys=True)


def matched(requests: Sequence[Request], stored: Sequence[Stored]) -> tuple[dict[int, Stored], list[Stored]]:
    """The answer for each request's number, and those that no request has. Equal requests may share one."""
    valid = [request for request in requests if not request.error]
    known = [*_with_digests(stored, valid)]
    own, equal = {one.digest_with_id: one for one in known}, {one.digest: one for one in known}
    found = {
        request.number: answer
        for request in valid
        if (answer := own.get(request.digest_with(json.dumps(request.id, sort_keys=True))) or equal.get(request.digest))
    }
    in_use = {(one.digest, one.record["answer"]) for one in found.values()}
    return found, [one for one in known if (one.digest, one.record["answer"]) not in in_use]


def _with_digests(stored: Sequence[Stored], requests: Sequence[Request]) -> Iterator[Stored]:
    """An older line's only digest covers its id, which by default was its place. So each request is tried with that
    id, from the last match on: a line that has kept its neighbour is found at once."""
    start = 0
    for one in stored:
        if one.digest is None:
            name, places = one.id_as_json, chain(range(start, len(requests)), range(start))
            place = next((place for place in places if requests[place].digest_with(name) == one.digest_with_id), None)
            if place is not None:
                one, start = one._replace(digest=requests[place].digest), place
        yield one
