"""What is special to SmallVLM. The promises are tested with all families."""

import runpy
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import leanvlm
from leanvlm.conversions.assembly import CHAT_TEMPLATE
from tests.toys import IMAGE, SmallVLMToy, Toy, assert_close, generate, step_logits, tokenizer

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_smallvlm.py"
TOY, TOKEN = SmallVLMToy(), "<|image_pad|>"
IMAGES = [Image.effect_noise(size, 80) for size in ((64, 32), (30, 100), (40, 40))]


@pytest.fixture
def processor():
    words = TOY.processor(tokenizer(TOKEN))
    words.chat_template = CHAT_TEMPLATE.replace("<|im_start|>", " w10 ").replace("<|im_end|>", " w11 ")
    return words


def samples(count):
    return [
        {
            "messages": [
                {"role": "user", "content": f"{TOKEN * (index % 3)} w20 w2{index}"},
                {"role": "assistant", "content": "w30 " * (1 + index)},
            ],
            "images": IMAGES[: index % 3],
        }
        for index in range(count)
    ]


def test_each_image_alone_and_unpadded_gives_its_tokens(processor):
    model, inputs = TOY.lean({"method": "none"}), processor(f"w20 {TOKEN} w21 {TOKEN}{TOKEN} w22", IMAGES)
    tower, projector, features = model.model.vision_tower, model.model.multi_modal_projector, []
    for pixels, shape in zip(inputs["pixel_values"], inputs["spatial_shapes"], strict=True):
        states = tower(pixels[None, : shape.prod()], None, shape[None]).last_hidden_state[0]
        features.append(projector.linear_2(torch.nn.functional.gelu(projector.linear_1(states))))
    assert len({len(part) for part in features}) == 3
    embeddings = model.get_input_embeddings()(inputs["input_ids"])
    embeddings[inputs["input_ids"] == IMAGE] = torch.cat(features)
    assert_close(model(**inputs).logits, TOY.stock()(inputs_embeds=embeddings).logits)


@pytest.mark.parametrize("method", ["sparsevlm", "visionzip"])
def test_padded_patches_play_no_part(processor, method):
    model, inputs = TOY.lean({"method": method}), processor(f"{TOKEN}{TOKEN} w20 w21", IMAGES[:2])
    noisy = inputs["pixel_values"] + 9 * (inputs["pixel_attention_mask"] == 0)[..., None]
    assert not torch.equal(noisy, inputs["pixel_values"])
    assert_close(model(**{**inputs, "pixel_values": noisy}).logits, model(**inputs).logits)


@pytest.mark.parametrize("pruning", [None, {"method": "none"}, {"method": "visionzip"}], ids=str)
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prefill_chunk_size": 2}], ids=str)
def test_the_processors_output_without_images(processor, pruning, options):
    model, stock = TOY.lean(pruning), TOY.stock()
    inputs = processor({"input_ids": [[20, 21, 22], [23]], "prompt_mask": [[1, 1, 1], [1]]}, padding_side="left")
    plain = {"input_ids": inputs["input_ids"], "attention_mask": inputs["attention_mask"].long()}
    assert_close(model(**inputs).logits, stock(**plain).logits)
    assert_close(step_logits(generate(model, inputs, **options)), step_logits(generate(stock, plain, **options)))


@pytest.mark.parametrize("pruning", [None, {"method": "none"}], ids=str)
def test_the_processors_batches_generate_what_their_rows_do(processor, pruning):
    def logits(chosen):
        inputs = processor.apply_chat_template(
            [sample["messages"][:1] for sample in chosen],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_assistant_tokens_mask=True,
            processor_kwargs={"images": [sample["images"] for sample in chosen], "padding_side": "left"},
        )
        return step_logits(generate(TOY.lean(pruning), inputs))

    assert_close(logits(samples(3)), torch.cat([logits([sample]) for sample in samples(3)]))


def test_the_config(tmp_path):
    vision = transformers.Siglip2VisionConfig()
    config = leanvlm.SmallVLMConfig(vision_config=vision, text_config={"tie_word_embeddings": True}, image_token_id=5)
    assert (config.vision_config.vision_use_head, vision.vision_use_head) == (False, True)
    assert (config.tie_word_embeddings, config.projector_hidden_act) == (True, "gelu")
    config.save_pretrained(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).to_json_string() == config.to_json_string()
    with pytest.raises(ValueError, match="got a 'clip_vision_model'"):
        leanvlm.SmallVLMConfig(vision_config=transformers.CLIPVisionConfig())
    for token in (None, 96):
        with pytest.raises(ValueError, match=f"image_token_id is {token}, and the embeddings have 96 rows"):
            leanvlm.SmallVLMModel(leanvlm.SmallVLMConfig(text_config=TOY.text_config(), image_token_id=token))


def test_pixels_need_their_shapes():
    inputs = TOY.inputs(TOY.prompt())
    del inputs["spatial_shapes"]
    with pytest.raises(ValueError, match="Pass all three"):
        TOY.lean()(**inputs)


def trainer(model, processor, folder, **options):
    defaults = {"per_device_train_batch_size": 4, "max_steps": 2, "learning_rate": 0.1, "max_grad_norm": 0}
    fixed = {"optim": "sgd", "lr_scheduler_type": "constant", "remove_unused_columns": False, "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, **defaults | fixed | options)
    collator = leanvlm.SmallVLMCollator(processor)
    return transformers.Trainer(model, arguments, collator, samples(4), processing_class=processor)


@pytest.mark.parametrize(
    "options",
    [{}, {"activation_checkpointing": True}, {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}],
    ids=["plain", "checkpointing", "accumulation"],
)
@torch.enable_grad()
def test_trainer_takes_the_steps_of_a_plain_loop(processor, tmp_path, options):
    model, expected = TOY.lean({"keep": 0.5}), TOY.lean({"keep": 0.5}).train()
    batch, optimizer = leanvlm.SmallVLMCollator(processor)(samples(4)), torch.optim.SGD(expected.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        outputs = expected(**batch, output_pruning=True)
        outputs.loss.backward()
        optimizer.step()
    assert outputs.pruning[1].keep <= 0.5
    assert all(weight.grad.any() for weight in expected.model.vision_tower.embeddings.parameters())
    trainer(model, processor, tmp_path, **options).train()
    assert model.is_activation_checkpointing == ("activation_checkpointing" in options)
    assert_close(model.state_dict(), expected.state_dict())


@torch.enable_grad()
def test_trainer_evaluates_saves_and_resumes(processor, tmp_path):
    first = trainer(TOY.lean({"keep": 0.5}), processor, tmp_path, save_steps=1)
    first.train()
    second = trainer(TOY.lean({"keep": 0.5}), processor, tmp_path / "resumed")
    second.train(resume_from_checkpoint=tmp_path / "checkpoint-1")
    assert_close(second.model.state_dict(), first.model.state_dict())
    saved = leanvlm.load(tmp_path / "checkpoint-2")
    batch = leanvlm.SmallVLMCollator(transformers.AutoProcessor.from_pretrained(tmp_path / "checkpoint-2"))(samples(4))
    predicted = first.predict(samples(4))
    assert predicted.metrics["test_loss"] == pytest.approx(saved(**batch).loss.item(), abs=1e-4)
    assert_close(torch.tensor(predicted.predictions), saved(**batch).logits)


@torch.enable_grad()
@pytest.mark.slow
def test_the_example_learns_with_a_toy_language_model(tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    words = ["<pad>", "<unk>", *example["COLOURS"], *example["SHAPES"]]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>").save_pretrained(tmp_path / "lm")
    config = Toy(depth=4).text_config()
    config.update({"vocab_size": len(words), "initializer_range": 0.05})
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "lm")
    results = example["main"]([str(tmp_path / "out"), "--text", str(tmp_path / "lm"), "--train-text"])
    for shares in results.values():
        assert shares["colour"] > 0.9  # by chance, 0.25
        assert shares["shape"] > 0.5  # 0.33
