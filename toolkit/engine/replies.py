"""What the engine returns for a request."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from leanvlm.models.pruning.report import RowReport

from .completions import StopReason

CUT_BY = {  # for each `stop_reason`
    "repetition": "The model had fallen into a loop.",
    "context": "The model's context was full. Give it less to read.",
}


@dataclass(frozen=True)
class Reply:
    text: str
    finish_reason: Literal["stop", "length"]
    stop_reason: StopReason | None
    prompt_tokens: int  # before pruning
    token_ids: Sequence[int]
    report: RowReport
    cache_bytes: int  # of the request's KV cache after prefill

    @property
    def new_tokens(self) -> int:
        return len(self.token_ids)

    def to_dict(self) -> dict[str, object]:
        report, audio = self.report, self.report.audio
        return {
            "answer": self.text,
            "finish_reason": self.finish_reason,
            **({"stop_reason": self.stop_reason} if self.stop_reason else {}),
            "visual_tokens": len(report.visual),
            "tokens_kept": report.tokens_per_layer[-1],
            "keep": report.keep,
            "tower_keep": report.tower_keep,
            "prompt_tokens": self.prompt_tokens,
            "new_tokens": self.new_tokens,
            **({} if audio is None else {"audio_tokens": len(audio.visual), "audio_keep": audio.keep}),
        }
