"""Run transformers' own model on the evaluation sets, and keep its replies and token probabilities in stock/.

A question that has its reply already is skipped, so a run resumes, and several can work on different sets.
"""

import json
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import TypedDict

import torch
from question_sets import add_set_arguments, read_sets
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForImageTextToText, BatchFeature, Idefics3ForConditionalGeneration, ProcessorMixin

import leanvlm
from leanvlm.evaluation.evaluator import scored_text
from leanvlm.evaluation.metrics import METRICS
from leanvlm.evaluation.questions import Question, by_image
from leanvlm.models.common.modeling_pruned import PrunedHead
from leanvlm.storage.files import Json

STORE = Path(__file__).with_name("stock")
MOST_TOKENS, LEAST_PROBABILITY = 8, 0.002  # of those that are kept for each step
PIXELS = ("pixel_values", "pixel_attention_mask")


class Reply(TypedDict):
    id: str
    digest: str  # of the image and the prompt
    text: str
    token_ids: list[int]
    likely: list[list[tuple[int, float]]]  # for each step, its likeliest tokens with their log-probabilities


def digest_of(question: Question) -> str:
    return sha256(f"{question.image_digest}{question.prompt}".encode()).hexdigest()[:16]


def file_of(model: str, dtype: str, group: str) -> Path:
    return STORE / f"{Path(model).name}-{dtype}" / f"{group}.jsonl"


def stored_replies(model: str, dtype: str, questions: Sequence[Question]) -> dict[Question, Reply]:
    """Those of the questions that have one."""
    files = {file_of(model, dtype, question.group) for question in questions}
    rows = [json.loads(line) for file in files if file.exists() for line in file.read_text().splitlines()]
    by_digest = {row["digest"]: row for row in rows}
    return {question: by_digest[digest_of(question)] for question in questions if digest_of(question) in by_digest}


def plain_inputs(processor: ProcessorMixin, question: Question) -> BatchFeature:
    """As a model card makes them."""
    messages: list[Json] = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question.prompt}]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(text=prompt, images=[question.read_image()], return_tensors="pt")


def likely_tokens(logits: Tensor) -> list[tuple[int, float]]:
    values, tokens = logits.float().log_softmax(0).topk(MOST_TOKENS)
    count = max(1, int((values.exp() >= LEAST_PROBABILITY).sum()))
    return [(int(token), round(float(value), 4)) for token, value in zip(tokens[:count], values[:count], strict=True)]


def stock_features(model: Idefics3ForConditionalGeneration, inputs: BatchFeature) -> object:
    return model.get_image_features(*(inputs[name] for name in PIXELS), return_dict=True)


@torch.no_grad()
def replies_on_image(
    model: PrunedHead,
    processor: ProcessorMixin,
    questions: Sequence[Question],
    encode: Callable[[BatchFeature], object],
    **options: object,
) -> list[Reply]:
    """By the plain `generate`, which gets the `options`. Several questions share one call of `encode`."""
    replies: list[Reply] = []
    features = None
    for question in questions:
        inputs = plain_inputs(processor, question).to(model.device, model.dtype)
        if len(questions) > 1:
            features = features or encode(inputs)
            text_inputs = {name: value for name, value in inputs.items() if name not in PIXELS}
            inputs = BatchFeature(text_inputs | {"mm_encoder_outputs": {"image": features}})
        output = model.generate(
            **inputs,
            **options,
            do_sample=False,
            use_cache=True,
            max_new_tokens=METRICS[question.metric].new_tokens,
            output_logits=True,
            return_dict_in_generate=True,
        )
        ids = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        likely = [likely_tokens(step[0]) for step in output.logits]
        text = scored_text(processor, ids)
        replies.append(
            {"id": question.id, "digest": digest_of(question), "text": text, "token_ids": ids, "likely": likely}
        )
    return replies


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add_set_arguments(parser, half="both")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    arguments = parser.parse_args()
    questions = read_sets(arguments.sets, arguments.half, arguments.sample)
    known = stored_replies(arguments.model, arguments.dtype, questions)
    model = AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=arguments.dtype)
    processor = leanvlm.load_processor(arguments.model)
    for own in tqdm(by_image([question for question in questions if question not in known]), unit="image"):
        file = file_of(arguments.model, arguments.dtype, own[0].group)
        file.parent.mkdir(exist_ok=True)
        replies = replies_on_image(model, processor, own, partial(stock_features, model))
        with file.open("a") as stream:
            stream.write("".join(json.dumps(reply, separators=(",", ":")) + "\n" for reply in replies))


if __name__ == "__main__":
    main()
