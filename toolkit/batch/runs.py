"""Answering many requests: into a file of answers, into a table, or row by row. The leader alone has the requests."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from leanvlm.utils.migrations import LIMIT_OF_1

from ..engine.engine import Engine
from ..engine.replies import CUT_BY
from ..runtime.checkpoints import identity, weights_digest
from ..runtime.cluster import Cluster
from ..runtime.hardware import dtype_name
from ..runtime.processes import require_alike
from ..runtime.pruning_choice import resumed_settings
from ..runtime.reporting import Reporter
from ..storage.files import Json
from .answer_file import AnswerFile, opened_answers, stored_setup
from .batching import BatchRunner, by_media
from .request import Request
from .table import Outcomes, Row, Table
from .table_file import Output

NAMED = 3  # of the answers that were cut


@dataclass
class Run:
    """Each process calls the same method. `counts` tells the leader what became of the requests."""

    engine: Engine
    batch_size: int
    reporter: Reporter
    cluster: Cluster | None = None
    new_engine: Callable[[], Engine] | None = None  # makes one like `engine`, on a worker of the cluster

    def __post_init__(self) -> None:
        self.processes, self.counts = self.engine.loader.processes, Counter(answered=0, earlier=0, failed=0)

    def to_file(self, requests: Sequence[Request], out: Path) -> None:
        """Answer those that `out` lacks."""
        self._keep_defaults_of(out)
        if setup := self._setup_or_help(self.engine.max_new_tokens):
            with opened_answers(out, requests, setup) as answers:
                self._fill(answers)
                self._report_cuts(requests, answers.outcomes(), "and give another --out")

    def to_table(self, table: Table, out: Output, keeps_limit: bool = False) -> None:
        """An interrupted run also writes the table. With `keeps_limit`, the length limit has to stay the same."""
        self._keep_defaults_of(out.journal)
        max_new_tokens = self.engine.max_new_tokens if keeps_limit else None
        if not (setup := self._setup_or_help(max_new_tokens)):
            return
        out.require_replaceable(table)
        with opened_answers(out.journal, table.requests, setup, "delete that file to start over") as answers:
            try:
                self._fill(answers)
            finally:
                out.write(table, outcomes := answers.outcomes())
        for row in table.rows:
            self._count_unfinished(table, row, outcomes)
        then = "and give another --out" if max_new_tokens else "and the same command answers only those again"
        self._report_cuts(table.requests, outcomes, then)

    def to_listener(self, table: Table, on_row: Callable[[Row, Json], object]) -> None:
        """Each row as soon as it and those before it are done. Nothing is stored."""
        if not self._setup_or_help(None):
            return
        waiting, outcomes = deque(table.rows), Outcomes()
        for new in self._outcomes(table.requests):
            outcomes |= new
            while waiting and all(request.number in outcomes for request in waiting[0].requests):
                self._count_unfinished(table, row := waiting.popleft(), outcomes)
                on_row(row, table.record(row, outcomes))
        self._report_cuts(table.requests, outcomes, "for the rest")

    def _keep_defaults_of(self, path: Path) -> None:
        """A file is finished with the defaults that it was begun with."""
        engine = self.engine
        stored = self.processes.from_leader(partial(stored_setup, path, engine.pruning.to_dict()))
        begun = resumed_settings(engine.config, stored.get("settings"), engine.pruning)
        limit = engine.max_new_tokens or (LIMIT_OF_1 if stored.get("max_new_tokens") == LIMIT_OF_1 else None)
        quantize = engine.quantize_for(begun)
        if stored and not engine.loader.is_quantize_given:
            quantize = stored.get("quantize") and "int8"
        asked = engine.pruning, engine.quantize_for(engine.pruning), engine.max_new_tokens
        if (begun, quantize, limit) != asked and self.processes.leads:
            self.reporter.say(f"{path} was begun with other defaults, and goes on with them. A new --out gets today's.")
        engine.pruning, engine.max_new_tokens = begun, limit
        _follow_quantize(engine, quantize)

    def _setup_or_help(self, max_new_tokens: int | None) -> Json | None:
        """All that an answer depends on beside its request. The other processes do their share, and get None."""
        setup = _setup_of(self.engine, max_new_tokens)
        self.processes.require_alike(setup)
        if self.processes.leads:
            return setup
        self.processes.help_with(self._runner([]).answer)
        return None

    def _runner(self, requests: Sequence[Request]) -> BatchRunner:
        media = [(digest, *one.pages) for one in requests for digest in one.media[-1:]]
        media += [(digest,) for one in requests for digest in one.media[:-1]]
        if self.processes.from_leader(lambda: len({*media}) == len(media)):  # none comes twice, so none is kept
            self.engine.feature_cache.max_bytes = 0
        return BatchRunner(self.engine, self.batch_size)

    def _fill(self, answers: AnswerFile) -> None:
        if answers.set_aside:
            self.reporter.say(f"{answers.set_aside} answers fit no request now, and are kept in {answers.unused_path}")
        self.counts["earlier"] = len(answers.answered)
        rest = [request for request in answers.requests if request.number not in answers.answered]
        total, earlier = len(answers.requests), len(answers.answered)
        with self.reporter.progress_bar("answering", "request", total=total, initial=earlier) as bar:
            for outcomes in self._outcomes(by_media(rest)):
                answers.append(outcomes)
                bar.update(len(outcomes))
        answers.finish()

    def _outcomes(self, requests: Sequence[Request]) -> Iterator[Outcomes]:
        """Several processes take a batch at a time."""
        size = self.batch_size if self.processes.size > 1 or self.cluster else max(1, len(requests))
        shares = [requests[start : start + size] for start in range(0, len(requests), size)]
        if self.cluster and self.new_engine:
            setup = _setup_of(self.engine, self.engine.max_new_tokens)
            answered = self.cluster.stream(shares, partial(_worker, self.new_engine, setup, self.batch_size))
        else:
            answered = self.processes.stream(shares, self._runner(requests).answer)
        for outcomes in answered:
            yield outcomes
            for outcome in outcomes.values():
                self.counts["failed" if "error" in outcome else "answered"] += 1
                if "error" in outcome:
                    self.reporter.say(f"failed: {outcome['error']}")

    def _count_unfinished(self, table: Table, row: Row, outcomes: Outcomes) -> None:
        """Unfinished JSON fills no cells, though it is an answer."""
        record = table.record(row, outcomes)
        for answer in record.get("answers", [record]):
            if "answer" in answer and "error" in answer:
                self.counts["unfinished"] += 1
                self.reporter.say(f"failed: {answer['error']:.300}")

    def _report_cuts(self, requests: Sequence[Request], outcomes: Outcomes, then: str) -> None:
        cut = [one for one in requests if outcomes[one.number].get("finish_reason") == "length"]
        for reason in (None, *CUT_BY):
            if own := [one.place for one in cut if outcomes[one.number].get("stop_reason") == reason]:
                places = "; ".join([*dict.fromkeys(own)][:NAMED]) + "; ..." * (len({*own}) > NAMED)
                how = f"({places}). {CUT_BY[reason]}" if reason else f"at their length limit ({places})."
                advice = "" if reason else f" Raise --max-new-tokens {then}."
                self.reporter.say(f"warning: {len(own)} of {len(requests)} answers were cut {how}{advice}")


def _setup_of(engine: Engine, max_new_tokens: int | None) -> Json:
    return {
        "model": identity(engine.source)[:16],
        "weights": weights_digest(engine.source),
        "settings": engine.pruning.to_dict(),
        "dtype": dtype_name(engine.dtype),
        "quantize": engine.quantize_for(engine.pruning),
        "max_new_tokens": max_new_tokens,
        "adapter": engine.loader.adapter_digest,
        "max_pixels": engine.max_pixels,
        **({"frames": engine.frames} if engine.config.supports_video else {}),
    }


def _follow_quantize(engine: Engine, quantize: str | None) -> None:
    if quantize != engine.quantize_for(engine.pruning):
        engine.loader.quantize, engine.loader.is_quantize_given = quantize, True


def _worker(
    new_engine: Callable[[], Engine], setup: Json, batch_size: int
) -> Callable[[Sequence[Request]], Iterator[Outcomes]]:
    """On a cluster. It follows the driver's settings, which may be those that a file was begun with."""
    engine = new_engine()
    engine.pruning, engine.max_new_tokens = engine.settings_for(setup["settings"]), setup["max_new_tokens"]
    _follow_quantize(engine, setup["quantize"])
    require_alike(_setup_of(engine, engine.max_new_tokens), setup, "A worker", "this machine")
    return BatchRunner(engine, batch_size).answer
