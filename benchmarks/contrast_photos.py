"""Whether contrasting with no image, or with a heavily pruned one, cuts SmolVLM's false "yes" answers.

Takes a file of yes/no questions, as for `leanvlm eval`. The reply is the first token, chosen greedily. Each image is
encoded once and each variant is prefilled once; every formula then merges the same logits.
"""

from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from transformers import AutoProcessor, PreTrainedTokenizerBase

import leanvlm
from leanvlm.cli.options import DEFAULT_MODEL
from leanvlm.evaluation.metrics import yes_or_no
from leanvlm.evaluation.questions import Question, read_questions
from leanvlm.evaluation.scoreboard import paired_share
from leanvlm.generation.distributions import Merger
from leanvlm.generation.variant_reader import VariantReader
from leanvlm.generation.variant_rows import TokenizedVariant
from leanvlm.runtime.hardware import describe, pick_device, pick_dtype
from leanvlm.storage.journal import Journal

PLAUSIBILITY, STRENGTHS = 0.1, (0.5, 1, 2)
WEAK = {"random": {"method": "random", "keep": 0.1}, "sparsevlm": {"method": "sparsevlm", "keep": 0.15}}
OTHERS = ("no image", *WEAK)


@torch.no_grad()
def replies(generator: leanvlm.PromptArrayGenerator, questions: Sequence[Question]) -> dict[str, dict[str, str]]:
    """For each question on one image and each setting, the reply."""
    image = leanvlm.read_image(questions[0].image)
    images = {"full": image} | {name: leanvlm.PrunedImage(image, pruning) for name, pruning in WEAK.items()}
    operands = "|".join(["<image:full>", "", *(f"<image:{name}>" for name in WEAK)])
    array = leanvlm.expand(f"{{{operands}}}{{{'|'.join(leanvlm.escape(one.prompt) for one in questions)}}}", images)
    rows = generator.rows(array, chat_mode=True, images=images)
    logits: dict[TokenizedVariant, torch.Tensor] = {}
    for with_image in (True, False):  # two batches, so that the short rows are not padded
        own = [row for row in rows if bool(row.pictures) == with_image]
        reader = VariantReader(generator.model, own, 1, generator.special.pad, use_cache=True)
        logits.update(zip(own, reader.start(), strict=True))
    by_question = torch.stack([logits[row] for row in rows]).unflatten(0, (len(questions), -1))
    return {one.id: merged(generator.tokenizer, own) for one, own in zip(questions, by_question, strict=True)}


def merged(tokenizer: PreTrainedTokenizerBase, logits: torch.Tensor) -> dict[str, str]:
    results = {"image alone": Merger(())(logits[:1])}
    for index, other in enumerate(OTHERS, 1):
        results[f"{other} alone"] = Merger(())(logits[[index]])
        for strength in STRENGTHS:
            merge = Merger(leanvlm.expand(rf"A~\[{strength}]B").operations, plausibility=PLAUSIBILITY)
            results[f"against {other}, {strength}"] = merge(logits[[0, index]])
    return {name: str(tokenizer.decode(scores.argmax(-1))) for name, scores in results.items()}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--journal", type=Path, help="keeps finished images, so that a run can go on")
    parser.add_argument("--edge", type=int, default=1024, help="the processor's longest edge, in pixels")
    parser.add_argument("--images", type=int, help="only the first so many")
    arguments = parser.parse_args()
    by_image = defaultdict(list)
    for question in read_questions([arguments.questions]):
        by_image[question.image_digest].append(question)
    device = pick_device("auto")
    model = leanvlm.load(DEFAULT_MODEL, {"method": "none"}, dtype=pick_dtype(device, torch.bfloat16), device_map=device)
    processor = AutoProcessor.from_pretrained(DEFAULT_MODEL, size={"longest_edge": arguments.edge})
    generator = leanvlm.PromptArrayGenerator(model, processor)
    journal = Journal(arguments.journal, {"edge": arguments.edge, "weak": WEAK, "dtype": str(model.dtype)})
    asked: list[Question] = []
    results: dict[str, dict[str, str]] = {}
    for digest, questions in list(by_image.items())[: arguments.images]:
        results |= journal.result(digest, partial(replies, generator, questions))
        asked += questions
    print(f"{describe(device)}; {model.dtype}; {len(asked)} questions")
    report(asked, results)


def report(questions: Sequence[Question], results: dict[str, dict[str, str]]) -> None:
    truth = [yes_or_no(one.answers[0]) for one in questions]
    said = {name: [yes_or_no(results[one.id][name]) for one in questions] for name in results[questions[0].id]}
    right = {name: [own == wanted for own, wanted in zip(one, truth, strict=True)] for name, one in said.items()}
    errors = f'False "yes" of {truth.count("no")} | False "no" of {truth.count("yes")}'
    print(f"| Prompt | {errors} | Other | Right | Share |\n" + "|---" * 6 + "|")
    for name, own in said.items():
        pairs = list(zip(own, truth, strict=True))
        share = paired_share(right[name], right["image alone"], [one.image_digest for one in questions])
        interval = "{value:.1%} ({low:.0%}-{high:.0%})".format(**share) if share and name != "image alone" else "-"
        counts = pairs.count(("yes", "no")), pairs.count(("no", "yes")), own.count(None), sum(right[name])
        print("|", " | ".join(map(str, (name, *counts, interval))), "|")


if __name__ == "__main__":
    main()
