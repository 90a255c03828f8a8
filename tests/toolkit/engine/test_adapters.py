"""A LoRA on the engine's model. The truth is PEFT on the stock model."""

import json

import pytest
import torch
import transformers

from leanvlm import Engine, InputError
from tests.toolkit.requesting import asking, batch_command, model_flags, picture, requests, write_lines

peft = pytest.importorskip("peft")
NONE = {"method": "none"}


def trained(base, folder, seed=0):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForImageTextToText.from_pretrained(base), config).eval()
    model.save_pretrained(folder)
    return model


def test_by_its_name_or_as_the_model(llava, cli, here):
    model, plain = trained(llava, "lora"), Engine(llava, NONE, max_new_tokens=4)
    inputs = plain.inputs([plain.dialogue(asking(0))])
    expected = model.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].shape[1] :].tolist()
    assert plain.answer(asking(0)).token_ids != expected
    for engine in Engine(llava, NONE, adapter="lora"), Engine("lora", NONE):
        assert (reply := engine.answer(asking(0), max_new_tokens=4)).token_ids == expected
    picture(0).save("0.png")
    for flags in (*model_flags(llava), "--adapter", "lora"), model_flags("lora"):
        assert cli("ask", "0.png", "w20 w21", "--method", "none", *flags)[1].strip() == reply.text


def test_a_method_prunes_as_on_the_merged_model(llava, here):
    trained(llava, "lora").merge_and_unload().save_pretrained("merged")
    pruning, processor = {"method": "sparsevlm"}, Engine(llava, lazy=True).processor
    engines = Engine(llava, pruning, adapter="lora"), Engine("merged", pruning, processor=processor)
    unmerged, merged = (one.answer(asking(1), max_new_tokens=6) for one in engines)
    assert unmerged.token_ids == merged.token_ids and unmerged.report.keep < 1


def test_answers_of_another_adapter_are_not_resumed(llava, cli, here):
    trained(llava, "lora")
    write_lines(requests(2))
    assert cli(*batch_command(llava, "--adapter", "lora"))[0] == 0
    assert json.loads(cli(*batch_command(llava, "--adapter", "lora"))[1])["earlier"] == 2
    trained(llava, "lora", seed=1)
    assert cli(*batch_command(llava, "--adapter", "lora"))[0] == 2


def test_one_that_does_not_fit_is_refused(llava, here):
    trained(llava, "lora")
    config = json.loads((here / "lora/adapter_config.json").read_text())
    (here / "lora/adapter_config.json").write_text(json.dumps(config | {"target_modules": ["k_proj"]}))
    with pytest.raises(InputError, match="lora"):
        Engine(llava, adapter="lora")
    with pytest.raises(InputError, match="is no adapter"):
        Engine(llava, adapter=llava)
