"""`Trainer`'s loss is `forward`'s, and it gathers the logits alone."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy
from transformers import AutoProcessor, Trainer, TrainingArguments

import leanvlm
from tests.models.test_labels import ANSWER, answered, no_warning, shifted, whole_text
from tests.models.test_megrezo import BOTH, HEARD
from tests.test_ecosystem import LORA
from tests.toy_families import TOYS, only_on
from tests.toys import assert_close, text

pytestmark = pytest.mark.filterwarnings("ignore:The labels cover the question")
DEPTH, HALF = 4, {"method": "fastv", "keep": 0.6}


@pytest.fixture
def trainer(tmp_path):
    """A `Trainer` whose samples are whole batches. One step takes them all, and changes no weight."""

    def make(model, batches, compute_loss_func=None, **options):
        arguments = TrainingArguments(
            tmp_path,
            max_steps=1,
            learning_rate=0.0,
            per_device_train_batch_size=1,
            per_device_eval_batch_size=1,
            gradient_accumulation_steps=len(batches),
            remove_unused_columns=False,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
            **options,
        )
        return Trainer(model, arguments, lambda one: dict(one[0]), batches, compute_loss_func=compute_loss_func)

    return make


@torch.enable_grad()
def logged(trainer):
    trainer.train()
    return pytest.approx([trainer.state.log_history[0][name] for name in ("loss", "grad_norm")], rel=1e-3)


@torch.enable_grad()
def plain(model, batches, weights):
    """The loss and its gradient's norm: the weighted mean of each batch's mean over the positions that have logits."""
    loss = 0
    for batch, weight in zip(batches, weights, strict=True):
        logits = model(**batch).logits
        live = logits.any(-1)
        loss += cross_entropy(logits[live], shifted(batch["labels"])[live]) * weight / sum(weights)
    gradients = torch.autograd.grad(loss, [one for one in model.parameters() if one.requires_grad], allow_unused=True)
    return [loss.item(), torch.cat([one.flatten() for one in gradients if one is not None]).norm().item()]


def on_answers(toy, *rows, **options):
    inputs, _, labels = answered(toy, *rows, **options)
    return inputs | {"labels": labels}


@pytest.mark.slow(cases=3)
def test_pruned_positions_stay_out_of_the_divisor(toy, trainer):
    toy = TOYS[toy.family](DEPTH)
    model, inputs = toy.lean(HALF), toy.inputs(toy.prompt(1), toy.prompt(0, 3))
    batches = [inputs | {"labels": whole_text(inputs, "nothing")}]
    expected, run = plain(model, batches, [1]), trainer(model, batches)
    assert logged(run) == expected
    assert run.evaluate(batches)["eval_loss"] == pytest.approx(expected[0], rel=1e-4)


def test_accumulated_batches_weigh_by_their_labels_also_with_lora(trainer):
    toy = TOYS["qwen3_vl"](DEPTH)
    model = get_peft_model(toy.lean(HALF), LoraConfig(**LORA))
    batches = [toy.inputs(row) for row in (toy.prompt(2), toy.prompt(0, 3), toy.prompt(1, 20))]
    batches = [inputs | {"labels": inputs["input_ids"]} for inputs in batches]
    expected = plain(model, batches, [batch["labels"].numel() - 1 for batch in batches])
    assert logged(trainer(model, batches)) == expected


@pytest.mark.slow(cases=3)
def test_with_labels_on_answers_accumulation_changes_nothing(toy, trainer):
    toy = TOYS[toy.family](DEPTH)
    model, rows = toy.lean(HALF), [(toy.prompt(1), text(1)), (toy.prompt(1, 3, seed=2), text(9, seed=1))]
    split = [on_answers(toy, row, answer=answer) for row, answer in rows]
    whole = toy.inputs(*(row + answer for row, answer in rows))
    whole["labels"] = torch.full_like(whole["input_ids"], -100)
    for labels, (_, answer) in zip(whole["labels"], rows, strict=True):
        labels[-len(answer) :] = answer.ids
    assert logged(trainer(model, split)) == plain(model, [whole], [1])


def test_a_batch_whose_labelled_positions_are_all_pruned_adds_nothing():
    toy = TOYS["llava"](DEPTH)
    model, inputs = toy.lean({"method": "random"}), toy.inputs(toy.prompt())
    targets = torch.where(model(**inputs).logits.any(-1), -100, 20)
    assert model(**inputs, labels=inputs["input_ids"], shift_labels=targets, num_items_in_batch=50).loss == 0


@torch.enable_grad()
def test_a_trainer_that_withholds_the_labels_needs_a_prompt_mask(trainer):
    toy = TOYS["qwen2_5_vl"](DEPTH)
    model, row = toy.lean(HALF), toy.prompt()
    inputs, prompt, labels = answered(toy, row)
    run = trainer(model, [inputs | {"labels": labels}], label_smoothing_factor=0.1)
    for call in (run.train, lambda: run.evaluate(run.train_dataset)):
        with pytest.warns(UserWarning, match="without labels or prompt_mask.*label_smoothing_factor"):
            call()

    def smoothed(outputs, labels, num_items_in_batch):
        logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        return cross_entropy(logits, targets, label_smoothing=0.1, reduction="sum") / num_items_in_batch

    expected = cross_entropy(model(**inputs, labels=labels).logits[0, -5:-1], ANSWER.ids, label_smoothing=0.1)
    with no_warning():
        output = trainer(model, [inputs | {"labels": labels, "prompt_mask": prompt}], smoothed).train()
    assert output.training_loss == pytest.approx(expected.item(), rel=1e-4)


def assert_gathers_logits(trainer, model, batch):
    assert_close(torch.from_numpy(trainer(model, [batch]).predict([batch]).predictions), model(**batch).logits)


@pytest.mark.parametrize("settings", [HALF, {"method": "none"}], ids=["pruned", "unpruned"])
def test_predict_gathers_the_logits_alone(toy, trainer, settings):
    toy = TOYS[toy.family](DEPTH)
    row = toy.prompt() + toy.video(0) + text(3) if hasattr(toy, "video") else toy.prompt()
    assert_gathers_logits(trainer, toy.lean(settings), on_answers(toy, row))


@only_on("qwen3_vl")
def test_predict_without_labels(toy, trainer):
    with no_warning():
        assert_gathers_logits(trainer, toy.lean(), toy.inputs(toy.video(0) + text(3)))


@pytest.mark.parametrize(("messages", "audio_keep"), [(HEARD, None), (HEARD, 0.5), (BOTH, 0.5)])
def test_audio(converted_megrez, trainer, recwarn, messages, audio_keep):
    model = leanvlm.load(converted_megrez, {"keep": 0.6, "audio_keep": audio_keep})
    batch = dict(AutoProcessor.from_pretrained(converted_megrez)(messages))
    batch["labels"] = batch["input_ids"].long()
    assert_gathers_logits(trainer, model, batch)
    assert any("labels cover the question" in str(one.message) for one in recwarn) == bool(audio_keep)
