"""Time a converted repository beside its stock checkpoint, both in one installation of vLLM. It resumes.

With --first-token, the model has Qwen3-VL-2B's widths, a sixth of its layers and random weights.
"""

import json
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import torch
import transformers
from question_sets import add_set_arguments, read_sets
from tokenizers import Tokenizer, models, pre_tokenizers
from workers import as_scored, peer_answers, started

import leanvlm
from leanvlm.cli import terminal
from leanvlm.evaluation.questions import Question, spread_sample
from leanvlm.evaluation.shapes import Qwen3VLShape
from leanvlm.runtime.hardware import describe, pick_device
from leanvlm.storage.files import Json
from leanvlm.storage.work_folder import WorkFolder

QWEN_TOKENS = ["<pad>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
QWEN_TEMPLATE = "<|vision_start|><|image_pad|><|vision_end|>{{ messages[0].content[1].text }}"


def save_qwen(folder: Path) -> Path:
    shape = Qwen3VLShape(depth=5, tower_depth=4).config().to_dict()
    ids: Json = {"vision_start_token_id": 1, "vision_end_token_id": 2, "image_token_id": 3, "video_token_id": 4}
    parts = {"text_config": shape["text_config"] | {"vocab_size": 1024}, "vision_config": shape["vision_config"]}
    transformers.Qwen3VLForConditionalGeneration(transformers.Qwen3VLConfig(**parts, **ids)).save_pretrained(folder)
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate([*QWEN_TOKENS, "?"])}, "?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    named = {"pad_token": QWEN_TOKENS[0], "extra_special_tokens": QWEN_TOKENS[1:]}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named).save_pretrained(folder)
    pixels = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    images = {"image_processor_type": "Qwen2VLImageProcessor", "size": {"shortest_edge": 2**16, "longest_edge": 2**22}}
    processor = {"processor_class": "Qwen3VLProcessor", "image_processor": pixels | images}
    processor["video_processor"] = pixels | {"video_processor_type": "Qwen3VLVideoProcessor"}
    (folder / "processor_config.json").write_text(json.dumps(processor), encoding="utf-8")
    (folder / "chat_template.jinja").write_text(QWEN_TEMPLATE, encoding="utf-8")
    return folder


def timed(arguments: Namespace, model: str | Path, questions: Sequence[Question]) -> tuple[list[str], float]:
    """Short answers are asked for all at once, and first tokens one after the other."""
    script = Path(__file__).with_name("peer_worker.py")
    with started([*shlex.split(arguments.python), str(script), "vllm", str(model), "--dtype", arguments.dtype]) as own:
        peer_answers(own, questions[-1:], 1)  # to warm up
        start = perf_counter()
        if arguments.first_token:
            texts = [peer_answers(own, [one], 1)[0] for one in questions]
        else:
            texts = peer_answers(own, questions)
        return texts, perf_counter() - start


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add_set_arguments(parser, half="held-out")
    parser.add_argument("--python", required=True, help="the command for a Python that has vLLM and leanvlm")
    parser.add_argument("--timed", type=int, default=4, help="how many questions of each set")
    parser.add_argument("--first-token", action="store_true")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--work", type=Path, default=Path("leanvlm-work"), help="as for leanvlm eval")
    arguments = parser.parse_args()
    questions = spread_sample(read_sets(arguments.sets, arguments.half, arguments.sample), arguments.timed)
    work, hardware = WorkFolder(arguments.work), describe(pick_device())
    key = [hardware, arguments.model, arguments.first_token, arguments.dtype, [one.id for one in questions]]
    torch.manual_seed(0)
    with TemporaryDirectory() as folder:
        stock = save_qwen(Path(folder, "stock")) if arguments.first_token else arguments.model
        lean = leanvlm.convert(stock, Path(folder, "lean"), {"method": "pixelprune"} if arguments.first_token else None)
        sides = {"stock": stock, "leanvlm": lean}
        done = {
            name: work.value("vllm", [name, *key], partial(timed, arguments, own, questions))
            for name, own in sides.items()
        }
        processor, rows = leanvlm.load_processor(lean), []
    for name, (texts, seconds) in done.items():
        right = sum(one.is_right(as_scored(processor, text), "") for one, text in zip(questions, texts, strict=True))
        times = f"{seconds / len(questions):.1f}", f"{done['stock'][1] / seconds:.2f}x"
        rows.append([name, "-" if arguments.first_token else str(right), *times])
    print(f"{hardware}; {arguments.dtype}; {len(questions)} questions\n")
    print(terminal.markdown_table(["", "Right", "Seconds for each", "Speed-up"], rows))


if __name__ == "__main__":
    main()
