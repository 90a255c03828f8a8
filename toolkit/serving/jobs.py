"""A request's answers on their way from the model's thread to the event loop."""

import asyncio
from functools import partial
from typing import NamedTuple

from ..engine.completions import Completion
from ..engine.options import RequestOptions
from .errors import api_error


class Piece(NamedTuple):
    """Of one of the answers. Without a `field`, that answer is whole."""

    choice: int
    field: str | None = None
    text: str = ""


class Job(Completion):
    """Made and read on the event loop, and written by the model's thread."""

    def __init__(self, options: RequestOptions, stream: bool) -> None:
        super().__init__(options)
        loop, pieces = asyncio.get_running_loop(), asyncio.Queue[Piece]()

        def send(index: int, field: str | None, text: object) -> None:  # a method would keep the job until a collection
            loop.call_soon_threadsafe(pieces.put_nowait, Piece(index, field, text if isinstance(text, str) else ""))

        for index, one in enumerate(self.choices):
            one.on_finish = partial(send, index, None)
            if stream:
                one.on_text, one.on_reasoning = partial(send, index, "content"), partial(send, index, "reasoning")
        self._pieces, self._unfinished = pieces, options.n

    @property
    def choices(self) -> list[Completion]:
        return [self, *self.others]

    async def next_piece(self) -> Piece | None:
        """None once all answers are whole. Without `stream`, the only pieces are their ends."""
        if not self._unfinished:
            return None
        if (piece := await self._pieces.get()).field is None:
            self._unfinished -= 1
            if fault := self.choices[piece.choice].fault:
                raise api_error(fault)
        return piece
