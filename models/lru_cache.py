"""A cache with a limit on its bytes."""

from collections import OrderedDict
from collections.abc import Hashable
from threading import Lock
from typing import TypeVar

Value = TypeVar("Value")


class LRUCache:
    """The least recently used values go first. Values of several types share the limit, but never a key."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.nbytes, self._lock = max_bytes, 0, Lock()
        self._entries: OrderedDict[Hashable, tuple[object, int]] = OrderedDict()

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.nbytes = 0

    def get(self, key: Hashable, kind: type[Value]) -> Value | None:
        with self._lock:
            value, _ = self._entries.get(key, (None, 0))
            if not isinstance(value, kind):
                return None
            self._entries.move_to_end(key)
            return value

    def put(self, key: Hashable, value: Value, nbytes: int) -> Value:
        with self._lock:
            if nbytes <= self.max_bytes:
                self.nbytes += nbytes - self._entries.pop(key, (None, 0))[1]
                self._entries[key] = value, nbytes
            while self.nbytes > self.max_bytes:
                self.nbytes -= self._entries.popitem(last=False)[1][1]
        return value
