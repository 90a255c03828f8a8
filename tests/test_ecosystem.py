"""Pruned models in transformers' other tools. Assisted decoding and static caches are among the promises' tests."""

from threading import Thread

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import CompileConfig, TextIteratorStreamer, Trainer, TrainingArguments, pipeline

import leanvlm
from leanvlm.processors.chat_inputs import chat_inputs
from tests.qwen_toys import page
from tests.toy_families import TOYS
from tests.toys import assert_close, generate, step_logits, text, tokenizer

LORA = {
    "r": 4,
    "target_modules": r".*(language|text)_model.*\.(q_proj|k_proj|v_proj|up_proj)",
    "task_type": "CAUSAL_LM",
}


def chat(image, question):
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}]


def reply(model, processor, image, question, **options):
    inputs = chat_inputs(processor, [([image], question)])
    tokens = model.generate(**inputs, max_new_tokens=6, **options)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(tokens, skip_special_tokens=True).strip()


def test_the_pipeline(checkpoint):
    model, processor, image = leanvlm.load(checkpoint, {"keep": 0.3}), leanvlm.load_processor(checkpoint), page(60, 44)
    ask = pipeline("image-text-to-text", model=model, processor=processor, device="cpu")
    for options in ({}, {"pruning": {"method": "none"}}):
        (result,) = ask(
            text=chat(image, "w20 w21"), generate_kwargs={"max_new_tokens": 6, **options}, return_full_text=False
        )
        assert result["generated_text"].strip() == reply(model, processor, image, "w20 w21", **options)
    with pytest.raises(ValueError, match="Did you mean 'keep'"):
        ask(text=chat(image, "w20 w21"), generate_kwargs={"pruning": {"kep": 0.5}})


def test_the_pipeline_opens_a_converted_repository_and_batches(tmp_path):
    out = leanvlm.convert(TOYS["llava"]().save(tmp_path / "stock"), tmp_path / "out", {"keep": 0.3})
    ask, requests = (
        pipeline("image-text-to-text", str(out), device="cpu"),
        [(page(60, 44), "w20"), (page(30, 30, 1), "w21 w22 w23")],
    )
    results = ask(text=[chat(*request) for request in requests], batch_size=2, max_new_tokens=6, return_full_text=False)
    expected = [reply(leanvlm.load(out), ask.processor, *request) for request in requests]
    assert [result[0]["generated_text"].strip() for result in results] == expected


def test_streaming_from_another_thread(toy):
    model, inputs, words = toy.lean(), toy.inputs(toy.prompt()), tokenizer()
    streamer = TextIteratorStreamer(words, skip_prompt=True, timeout=60)
    Thread(target=model.generate, kwargs={**inputs, "max_new_tokens": 5, "streamer": streamer}).start()
    assert "".join(streamer) == words.decode(generate(model, inputs).sequences[0, -5:])


def labelled(toy, *rows):
    inputs = toy.inputs(*(row + text(4, seed=8) for row in rows))
    labels = inputs["input_ids"].clone()
    labels[:, :-4] = -100
    return inputs | {"labels": labels}


@torch.enable_grad()
@pytest.mark.slow(cases=3)
def test_lora_trains_saves_loads_and_merges(toy, tmp_path):
    torch.manual_seed(0)
    model, batch = get_peft_model(toy.lean(), LoraConfig(**LORA)), labelled(toy, toy.prompt(1), toy.prompt(2, 3))
    optimizer, losses = torch.optim.Adam([one for one in model.parameters() if one.requires_grad], 3e-3), []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
    assert_close(losses[0], toy.lean()(**batch).loss)
    assert losses[-1] < losses[0]
    model.save_pretrained(tmp_path)
    inputs, loaded = toy.inputs(toy.prompt()), toy.lean()
    expected = generate(model.eval(), inputs, output_pruning=True)
    assert expected.pruning[0].keep < 0.5
    loaded.load_adapter(str(tmp_path))
    for same in (loaded, PeftModel.from_pretrained(toy.lean(), tmp_path).merge_and_unload()):
        assert_close(step_logits(generate(same, inputs)), step_logits(expected))


@torch.enable_grad()
def test_the_trainer_with_lora_and_checkpointing(tmp_path):
    toy = TOYS["qwen3_vl"]()
    model, batch = get_peft_model(toy.lean(), LoraConfig(**LORA)), labelled(toy, toy.prompt(1), toy.prompt(2, 3))
    before = model(**batch).loss
    arguments = TrainingArguments(
        tmp_path,
        max_steps=3,
        learning_rate=3e-3,
        gradient_checkpointing=True,
        use_cpu=True,
        save_strategy="no",
        per_device_train_batch_size=1,
        remove_unused_columns=False,
    )
    Trainer(model, arguments, data_collator=lambda _: dict(batch), train_dataset=[0]).train()
    assert model.eval()(**batch).loss < before


@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
@pytest.mark.slow
def test_compiling_changes_nothing(family):
    toy, graphs = TOYS[family](), []
    model, inputs = toy.lean(), toy.inputs(*toy.mixed_rows())
    expected = step_logits(generate(model, inputs, 3))
    torch.compiler.reset()
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    assert_close(step_logits(generate(model, inputs, 3)), expected)
    assert graphs


def test_one_whole_graph_is_refused_with_the_reason():
    toy = TOYS["llava"]()
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="Compile without fullgraph"):
        torch.compile(toy.lean(), backend="eager", fullgraph=True)(**toy.inputs(toy.prompt()))


def test_unpruned_decoding_is_one_graph_as_in_the_stock_model():
    toy, graphs = TOYS["llava"](depth=2), []
    model, inputs = toy.lean({"method": "none"}), toy.inputs(toy.prompt())
    expected = generate(model, inputs, 3)
    torch.compiler.reset()
    config = CompileConfig(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward, mode=None)
    config._compile_all_devices = True
    assert_close(
        step_logits(generate(model, inputs, 3, cache_implementation="static", compile_config=config)),
        step_logits(expected),
    )
    assert len(graphs) == 1
