"""A request's answer on its way from the model's thread to the event loop."""

import asyncio

from ..engine.completions import Completion
from ..engine.options import RequestOptions
from .errors import api_error


class Job(Completion):
    """Made and read on the event loop, and written by the model's thread."""

    def __init__(self, options: RequestOptions, stream: bool) -> None:
        loop, pieces = asyncio.get_running_loop(), asyncio.Queue[str | None]()

        def send(piece: str | None) -> None:  # as a method, it would keep the job until a collection
            loop.call_soon_threadsafe(pieces.put_nowait, piece)

        super().__init__(options, send if stream else None, lambda _: send(None))
        self._pieces = pieces

    async def next_piece(self) -> str | None:
        """None once the answer is whole. Without `stream`, there are no pieces before that."""
        if (piece := await self._pieces.get()) is None and self.fault:
            raise api_error(self.fault)
        return piece
