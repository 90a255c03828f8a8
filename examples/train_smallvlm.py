"""Teach a new SmallVLM to name coloured shapes, with pruning on, and test it on images that it has not seen.

python examples/train_smallvlm.py shapes
"""

import random
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from transformers import AutoProcessor, Siglip2VisionConfig, Siglip2VisionModel, Trainer, TrainingArguments, set_seed

import leanvlm
from leanvlm import SmallVLMForConditionalGeneration as SmallVLM

COLOURS = ("red", "green", "blue", "yellow")
SHAPES = ("square", "triangle", "cross")
QUESTION = "What is this?"
TESTED = 240


def make_chat(seed: int) -> list[dict[str, object]]:
    """A question and its answer about a shape of any size, somewhere on a grey image of any aspect ratio."""
    pick = random.Random(seed)
    colour, shape, grey = pick.choice(COLOURS), pick.choice(SHAPES), pick.randint(0, 60)
    image = Image.new("RGB", (pick.randint(64, 112), pick.randint(64, 112)), (grey, grey, grey))
    size = round(min(image.size) * pick.uniform(0.6, 0.9))
    left, top = (pick.randint(0, side - size) for side in image.size)
    right, bottom, pen = left + size, top + size, ImageDraw.Draw(image)
    if shape == "triangle":
        pen.polygon([(left, bottom), (right, bottom), (left + size // 2, top)], colour)
    elif shape == "square":
        pen.rectangle((left, top, right, bottom), colour)
    else:
        pen.line((left, top, right, bottom), colour, size // 8)
        pen.line((left, bottom, right, top), colour, size // 8)
    content = [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": content}, {"role": "assistant", "content": f"{colour} {shape}"}]


def new_repository(text: str, folder: Path) -> Path:
    """A small random vision encoder, joined to the language model. For real work, take a trained encoder."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = Siglip2VisionConfig.from_dict(sizes | {"patch_size": 8, "num_patches": 16, "vision_use_head": False})
    Siglip2VisionModel(config).save_pretrained(folder / "tower")
    return leanvlm.assemble(folder / "tower", text, folder / "untrained", {"method": "sparsevlm", "keep": 0.5})


def train(model: SmallVLM, processor: leanvlm.SmallVLMProcessor, arguments: Namespace) -> None:
    """Train the vision encoder and the projector. The language model is frozen, unless `--train-text` is given."""
    for part in (model.model.language_model, model.lm_head):
        part.requires_grad_(arguments.train_text)
    settings = TrainingArguments(
        arguments.out / "checkpoints",
        max_steps=arguments.steps,
        per_device_train_batch_size=arguments.batch,
        learning_rate=arguments.learning_rate,
        warmup_steps=10,
        bf16=arguments.bf16,
        use_cpu=not torch.accelerator.is_available(),
        activation_checkpointing=arguments.gradient_checkpointing,
        remove_unused_columns=False,  # the collator needs "messages", which the model does not take
        logging_steps=20,
        save_strategy="no",
    )
    samples = [{"messages": make_chat(TESTED + index)} for index in range(arguments.steps * arguments.batch)]
    collator = leanvlm.SmallVLMCollator(processor)
    trainer = Trainer(model, settings, collator, samples, processing_class=processor)
    trainer.train()
    trainer.save_model(arguments.out / "trained")


def accuracy(model: SmallVLM, processor: leanvlm.SmallVLMProcessor, pruning: dict[str, str] | None) -> dict[str, float]:
    """The shares of the unseen images whose colour, shape and whole answer are right."""
    chats, replies = [make_chat(seed) for seed in range(TESTED)], []
    for start in range(0, TESTED, 40):
        inputs = processor.apply_chat_template(
            [chat[:1] for chat in chats[start : start + 40]],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            processor_kwargs={"padding": "longest", "padding_side": "left"},
        ).to(model.device)
        outputs = model.generate(**inputs, max_new_tokens=3, do_sample=False, pruning=pruning)
        replies += processor.batch_decode(outputs[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    pairs = [(reply.split(), str(chat[1]["content"]).split()) for reply, chat in zip(replies, chats, strict=True)]
    parts = {"colour": slice(1), "shape": slice(1, 2), "both": slice(None)}
    return {name: sum(given[part] == right[part] for given, right in pairs) / TESTED for name, part in parts.items()}


def main(argv: Sequence[str] | None = None) -> dict[str, dict[str, float]]:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder; the result goes to OUT/trained")
    parser.add_argument("--text", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama")
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bf16", action="store_true", help="mixed precision: faster where the hardware has it")
    parser.add_argument("--gradient-checkpointing", action="store_true")
    parser.add_argument("--train-text", action="store_true", help="also train the language model")
    arguments = parser.parse_args(argv)

    set_seed(arguments.seed)
    untrained = new_repository(arguments.text, arguments.out)
    processor = AutoProcessor.from_pretrained(untrained)
    train(leanvlm.load(untrained, dtype=torch.float32), processor, arguments)

    model = leanvlm.load(arguments.out / "trained", device_map="auto")
    results = {"pruned": accuracy(model, processor, None), "unpruned": accuracy(model, processor, {"method": "none"})}
    chance = {"colour": 1 / len(COLOURS), "shape": 1 / len(SHAPES), "both": 1 / len(COLOURS) / len(SHAPES)}
    for name, shares in {**results, "chance": chance}.items():
        print(f"{name:>8}:", ", ".join(f"{part} {share:.1%}" for part, share in shares.items()))
    return results


if __name__ == "__main__":
    main()
