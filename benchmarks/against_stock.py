"""Score pruning settings against the stock model's stored replies, and time them beside it. It resumes.

The replies come from the engine, or from the processor and the plain `generate`. The times are those of `leanvlm eval`.
"""

import json
from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

from divergence import confidence, divergence
from question_sets import add_set_arguments, read_sets
from second_question import messages
from stock_replies import PIXELS, Reply, digest_of, likely_tokens, replies_on_image, stored_replies
from torch import Tensor
from tqdm import tqdm
from transformers import BatchFeature

import leanvlm
from leanvlm.cli import terminal
from leanvlm.defaults import QUANTIZATIONS
from leanvlm.evaluation.evaluator import Evaluator, scored_text
from leanvlm.evaluation.metrics import METRICS
from leanvlm.evaluation.questions import Question, by_group, by_image, spread_sample
from leanvlm.evaluation.scoreboard import paired_share, speed
from leanvlm.evaluation.timing import Candidate
from leanvlm.runtime.hardware import describe, device_of, dtype_name
from leanvlm.runtime.pruning_choice import named_settings

DTYPE = "bfloat16"
THRESHOLDS = (0.6, 0.8, 0.9)
Replies = Mapping[Question, Reply]


def engine_replies(evaluator: Evaluator, candidate: Candidate, questions: Sequence[Question]) -> list[Reply]:
    engine, replies = evaluator.engine_of(candidate), list[Reply]()
    for one in questions:
        scores = list[Tensor]()
        options = leanvlm.RequestOptions(METRICS[one.metric].new_tokens, pruning=candidate.settings)
        completion = leanvlm.Completion(options, on_scores=scores.append)
        ids = [*engine.complete([engine.dialogue(messages(one.image, one.prompt))], [completion])[0].token_ids]
        text, likely = scored_text(engine.processor, ids), [*map(likely_tokens, scores)]
        replies.append({"id": one.id, "digest": digest_of(one), "text": text, "token_ids": ids, "likely": likely})
    return replies


def plain_replies(evaluator: Evaluator, candidate: Candidate, questions: Sequence[Question]) -> list[Reply]:
    model, settings = evaluator.engine_of(candidate).model, candidate.options["pruning"]

    def encode(inputs: BatchFeature) -> object:
        ids, pixels = inputs["input_ids"], {name: inputs[name] for name in PIXELS}
        return model.model.encode_images(ids, ids == model.config.image_token_id, settings, **pixels)

    return replies_on_image(model, evaluator.processor, questions, encode, pruning=settings)


def replies_of(evaluator: Evaluator, candidate: Candidate, questions: Sequence[Question], is_plain: bool) -> Replies:
    replies: dict[Question, Reply] = {}
    for own in tqdm(by_image(questions), candidate.name, unit="image"):
        key = evaluator.setup_of(candidate), is_plain, candidate.options["pruning"].to_dict(), [*map(digest_of, own)]
        make = partial(plain_replies if is_plain else engine_replies, evaluator, candidate, own)
        replies |= zip(own, evaluator.work.value("scored-replies", key, make), strict=True)
    return replies


def quality_cells(questions: Sequence[Question], ours: Replies, stock: Replies) -> list[str]:
    own, theirs = ([one.score(side[one]["text"], "") for one in questions] for side in (ours, stock))
    right = f"{round(sum(own), 2):g}/{len(questions)}"
    if ours is stock:
        return [right, "-", "-", "-", "-"]
    changes = [mine - other for mine, other in zip(own, theirs, strict=True)]
    return [
        right,
        terminal.share_cell(paired_share(own, theirs, [one.image_digest for one in questions])),
        f"{sum(one < 0 for one in changes)}, {sum(one > 0 for one in changes)}",
        f"{fmean(one.agree(ours[one]['text'], stock[one]['text']) for one in questions):.0%}",
        f"{fmean(divergence(stock[one], ours[one]) for one in questions):.3f}",
    ]


def time_cells(ours: Sequence[float], stock: Sequence[float]) -> list[str]:
    times = speed(ours, stock)
    return [
        f"{times['seconds']:.1f}" if ours else "-",
        terminal.speedup_cell(None if ours == stock else times["speedup"]),
    ]


def results_table(
    questions: Sequence[Question], replies: Mapping[str, Replies], times: Mapping[str, Mapping[Question, float]]
) -> str:
    rows, groups = [], by_group(questions)
    for group, asked in ({"all": [*questions]} | groups if len(groups) > 1 else groups).items():
        for name, own in replies.items():
            ours, stock = ([times[side][one] for one in asked if one in times[side]] for side in (name, "stock"))
            rows.append([group, name, *quality_cells(asked, own, replies["stock"]), *time_cells(ours, stock)])
    header = ["Set", "Settings", "Right", "Share of stock", "Lost, gained", "Agreement", "Divergence"]
    return terminal.markdown_table([*header, "Seconds", "Speed-up"], rows)


def noise_floor_table(model: str, questions: Sequence[Question], replies: Mapping[str, Replies]) -> str:
    """On the questions that the stock model has also answered in float32."""
    if not (exact := stored_replies(model, "float32", questions)):
        return ""
    compared = {"stock": replies["stock"], "stock in float32": exact, **replies}
    rows = [[name, *quality_cells([*exact], own, replies["stock"])] for name, own in compared.items()]
    header = ["Noise floor", "Right", "Share of stock", "Lost, gained", "Agreement", "Divergence"]
    return terminal.markdown_table(header, rows)


def second_look_table(replies: Mapping[str, Replies], times: Mapping[str, Mapping[Question, float]]) -> str:
    """What the first settings would give, if each unsure answer were made again at the time of the last settings."""
    _, first, *_, last = replies
    seconds, rows = {name: fmean(own.values()) for name, own in times.items()}, []
    for threshold in THRESHOLDS:
        unsure = {one for one, reply in replies[first].items() if confidence(reply) < threshold}
        final = {one: replies[last if one in unsure else first][one] for one in replies[first]}
        share = len(unsure) / len(final)
        speedup = seconds["stock"] / (seconds[first] + share * seconds[last])
        rows.append(
            [f"{threshold}", f"{share:.0%}", *quality_cells([*final], final, replies["stock"]), f"{speedup:.2f}x"]
        )
    header = ["Unsure below", "Repeated", "Right", "Share of stock", "Lost, gained", "Agreement", "Divergence"]
    return terminal.markdown_table([*header, "Speed-up"], rows)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add_set_arguments(parser, half="held-out")
    usual = [{"method": "auto"}, {"method": "downscale"}]
    parser.add_argument("--pruning", nargs="+", type=json.loads, default=usual, metavar="JSON")
    parser.add_argument("--quantize", choices=QUANTIZATIONS, help="default: as the engine chooses")
    parser.add_argument("--plain", action="store_true", help="answer by `generate`, as a converted repository does")
    parser.add_argument("--timed", type=int, default=3, help="how many questions of each set")
    parser.add_argument("--second-look", action="store_true", help="the first settings, then the last if unsure")
    parser.add_argument("--work", type=Path, default=Path("leanvlm-work"), help="as for leanvlm eval")
    arguments = parser.parse_args()
    if arguments.second_look and (len(arguments.pruning) < 2 or not arguments.timed):
        parser.error("--second-look needs two settings, and their times")
    questions = read_sets(arguments.sets, arguments.half, arguments.sample)
    replies: dict[str, Replies] = {"stock": stored_replies(arguments.model, DTYPE, questions)}
    if missing := len(questions) - len(replies["stock"]):
        parser.error(f"{missing} questions have no stored reply. Run stock_replies.py on these sets first")
    engine = leanvlm.Engine(arguments.model)
    evaluator = Evaluator.for_questions(engine, questions, arguments.work, None, terminal)
    named = named_settings(engine.config, map(engine.settings_for, arguments.pruning))
    quantize = arguments.quantize or ("none" if arguments.plain else None)
    candidates = [evaluator.candidate(name, settings, quantize) for name, settings in named.items()]
    for candidate in candidates:
        replies[candidate.name] = replies_of(evaluator, candidate, questions, arguments.plain)
    timed = spread_sample(questions, arguments.timed)
    measured = evaluator.times([evaluator.stock, *candidates], timed)
    times = {name: dict(zip(timed, own, strict=True)) for name, own in measured.items()}
    tables = [results_table(questions, replies, times), noise_floor_table(arguments.model, questions, replies)]
    tables += [second_look_table(replies, times)] if arguments.second_look else []
    print(
        f"{describe(device_of(engine.model))}; {dtype_name(engine.dtype)}; half: {arguments.half}",
        *filter(None, tables),
        sep="\n\n",
    )


if __name__ == "__main__":
    main()
