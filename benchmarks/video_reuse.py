"""Score and time SmolVLM2 on videos that show a number in one frame: stock, `auto`, and stock on fewer frames."""

import re
from argparse import ArgumentParser
from functools import partial
from hashlib import sha256
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from interleaving import seconds
from video_questions import FRAMES, QUESTION, VideoQuestion, make_questions

import leanvlm
from leanvlm.cli import terminal
from leanvlm.evaluation.scoreboard import paired_share, speed
from leanvlm.evaluation.timing import stock_twin
from leanvlm.runtime.hardware import describe, device_of, dtype_name, to_model
from leanvlm.storage.files import Json
from leanvlm.storage.work_folder import WorkFolder

NEW_TOKENS = 8
FEWER_FRAMES = {"fixed camera": 8, "slides": 4, "moving camera": 8}


class Player:
    """From the file to the answer. Without `pruning`, it runs the stock class."""

    def __init__(self, engine: leanvlm.Engine, pruning: Json | None, frames: int = FRAMES) -> None:
        self.engine = leanvlm.Engine(engine.model, pruning, processor=engine.processor, frames=frames, cache_bytes=0)
        self.stock = stock_twin(engine.model) if pruning is None else None
        self.key = (
            engine.model.name_or_path,
            dtype_name(engine.dtype),
            pruning and self.engine.pruning.to_dict(),
            frames,
        )

    def answer(self, question: VideoQuestion, tokens: int = NEW_TOKENS) -> tuple[str, float]:
        """The text, and the share of the patches of all frames that were computed."""
        content = [{"type": "video", "path": str(question.path)}, {"type": "text", "text": QUESTION}]
        messages, engine = [{"role": "user", "content": content}], self.engine
        if self.stock is None:
            reply = engine.answer(messages, max_new_tokens=tokens)
            return reply.text, reply.report.tower_keep
        inputs = to_model(engine.inputs([engine.dialogue(messages)]), self.stock)
        ids = self.stock.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        return engine.processor.decode(ids, skip_special_tokens=True), engine.frames / FRAMES


def digest(question: VideoQuestion) -> str:
    return sha256(question.path.read_bytes() + QUESTION.encode()).hexdigest()


def time_in_turn(players: dict[str, Player], question: VideoQuestion, turn: int) -> dict[str, float]:
    names = [*players][turn % len(players) :] + [*players][: turn % len(players)]
    return {name: seconds(partial(players[name].answer, question, 1)) for name in names}


def measure(
    players: dict[str, Player], questions: list[VideoQuestion], timed: int, work: WorkFolder
) -> list[list[str]]:
    right, computed, keys = {}, {}, [one.key for one in players.values()]
    for name, player in players.items():
        terminal.say(f"{questions[0].kind}: {name}")
        replies = [work.value("video", (player.key, digest(one)), partial(player.answer, one)) for one in questions]
        right[name] = [
            one.answer in re.findall(r"\d+", text) for one, (text, _) in zip(questions, replies, strict=True)
        ]
        computed[name] = fmean(share for _, share in replies)
    rounds = [
        work.value("video-times", (keys, digest(one)), partial(time_in_turn, players, one, turn))
        for turn, one in enumerate(questions[:timed])
    ]
    rows = []
    for name in players:
        share = paired_share(right[name], right["stock"], [*map(digest, questions)])
        times = speed(*([one[own] for one in rounds] for own in (name, "stock")))
        cells = [f"{sum(right[name])}/{len(questions)}", "-" if name == "stock" else terminal.share_cell(share)]
        cells += [f"{computed[name]:.0%}", f"{times['seconds']:.1f}" if rounds else "-"]
        rows.append(
            [questions[0].kind, name, *cells, "-" if name == "stock" else terminal.speedup_cell(times["speedup"])]
        )
    return rows


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("clips", nargs="+", type=Path, help="of fixed cameras, each at least 16 seconds long")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("--questions", nargs=3, type=int, default=[15, 10, 3], metavar=("FIXED", "SLIDES", "MOVING"))
    parser.add_argument("--first", type=int, default=0, help="the seed of each kind's first video")
    parser.add_argument("--timed", type=int, default=2, help="how many of each kind to time")
    parser.add_argument("--work", type=Path, default=Path("leanvlm-work"), help="keeps the results, to resume")
    arguments = parser.parse_args()
    engine, work, rows = leanvlm.Engine(arguments.model), WorkFolder(arguments.work), []
    counts = dict(zip(FEWER_FRAMES, arguments.questions, strict=True))
    with TemporaryDirectory() as folder:
        questions = [*make_questions(arguments.clips, counts, Path(folder), arguments.first)]
        Player(engine, None, 1).answer(questions[0])  # to warm up
        for kind in filter(counts.get, counts):
            players = {"stock": Player(engine, None), "auto": Player(engine, {"method": "auto"})}
            players[f"stock, {FEWER_FRAMES[kind]} frames"] = Player(engine, None, FEWER_FRAMES[kind])
            rows += measure(players, [one for one in questions if one.kind == kind], arguments.timed, work)
    print(f"{describe(device_of(engine.model))}; {dtype_name(engine.dtype)}\n")
    header = ["Video", "Settings", "Right", "Share of stock", "Patches computed", "First token, s", "Speed-up"]
    print(terminal.markdown_table(header, rows))


if __name__ == "__main__":
    main()
