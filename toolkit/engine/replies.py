"""What the engine returns for a request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from leanvlm.models.pruning.report import RowReport

from .completions import FinishReason, StopReason
from .logprobs import TokenLogprob
from .tool_replies import ToolCall

CUT_BY = {  # for each `stop_reason`
    "repetition": "The model had fallen into a loop.",
    "context": "The model's context was full. Give it less to read.",
}


@dataclass(frozen=True)
class Reply:
    text: str
    finish_reason: FinishReason
    stop_reason: StopReason | None
    prompt_tokens: int  # before pruning
    token_ids: Sequence[int]
    report: RowReport
    cache_bytes: int  # of the request's KV cache after prefill
    reasoning: str = ""  # a thinking model's thought, which is not part of `text`
    answer_ids: Sequence[int] = ()  # the `token_ids` after the thought
    tool_calls: Sequence[ToolCall] = ()
    logprobs: Sequence[TokenLogprob] = ()
    confidence: Mapping[str, float] = field(default_factory=dict)  # with a schema, for each property of the answer
    others: Sequence["Reply"] = ()  # with `n`, the further replies

    @property
    def new_tokens(self) -> int:
        return len(self.token_ids)

    def to_dict(self) -> dict[str, object]:
        report, audio = self.report, self.report.audio
        return {
            **self._answer(),
            **({"others": [one._answer() for one in self.others]} if self.others else {}),
            "visual_tokens": len(report.visual),
            "tokens_kept": report.tokens_per_layer[-1],
            "keep": report.keep,
            "tower_keep": report.tower_keep,
            "prompt_tokens": self.prompt_tokens,
            "new_tokens": self.new_tokens,
            **({} if audio is None else {"audio_tokens": len(audio.visual), "audio_keep": audio.keep}),
        }

    def _answer(self) -> dict[str, object]:
        optional = {
            "stop_reason": self.stop_reason,
            "reasoning": self.reasoning,
            "tool_calls": [call._asdict() for call in self.tool_calls],
            "logprobs": [one.to_dict() for one in self.logprobs],
            "confidence": self.confidence,
        }
        given = {name: value for name, value in optional.items() if value}
        return {"answer": self.text, "finish_reason": self.finish_reason, **given}
