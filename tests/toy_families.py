"""Toys of the families that cut images into grids or take video. Every family needs one in `TOYS`."""

import json
from types import MappingProxyType

import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from leanvlm.conversions.processor_loading import images_only
from tests.toys import (
    IMAGE,
    SEPARATOR,
    TEMPLATE,
    VIDEO,
    Idefics3Toy,
    LlavaToy,
    MegrezOToy,
    Sample,
    SmallVLMToy,
    Toy,
    tokenizer,
)

VIDEO_TEMPLATE = TEMPLATE.replace("else part['text']", "else '<video>' if part['type'] == 'video' else part['text']")


def noise(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


class Watching:
    """The processor is saved with its part for video, whose stock class needs torchvision."""

    video_token = "<video>"

    def save(self, folder):
        self.stock().save_pretrained(folder)
        self.processor(tokenizer(self.image_token, video_token=self.video_token)).save_pretrained(folder)
        for name in ("processor_config.json", "tokenizer_config.json"):
            values = json.loads((folder / name).read_text()) | {"processor_class": self.processor_class}
            values |= {"video_processor": self.video_settings()} if name.startswith("processor") else {}
            (folder / name).write_text(json.dumps(values))
        return folder


class LlavaNextToy(Toy):
    """With Mistral. An image is an overview and a grid with a token after each line, as many in all as LLaVA's."""

    family, language_model = "llava_next", "mistral"

    @property
    def shape(self):
        """The patch size, and the image's height and width."""
        return {6: (6, 24, 24), 24: (8, 384, 64)}[self.side]

    @property
    def grids(self):
        return [[4 * self.side * rows, 4 * self.side * columns] for rows, columns in ((1, 1), (4, 1), (1, 2), (2, 2))]

    def config(self):
        return transformers.LlavaNextConfig(
            text_config=self.text_config(sliding_window=4096),
            vision_config=transformers.CLIPVisionConfig(**self.vision_options(self.shape[0])),
            image_token_index=IMAGE,
            image_grid_pinpoints=self.grids,
        )

    def image(self, seed):
        edge = 4 * self.side
        return Sample(torch.full((self.side**2,), IMAGE), (noise(1 + self.shape[1] // edge, 3, edge, edge, seed=seed),))

    def pixels(self, samples):
        images = [image for sample in samples for image in sample.tiles]
        return {"pixel_values": pad_sequence(images, True), "image_sizes": torch.tensor([self.shape[1:]] * len(images))}

    def processor(self, tokenizer):
        edge = 4 * self.side
        images = transformers.LlavaNextImageProcessorPil(
            size={"shortest_edge": edge}, crop_size=edge, image_grid_pinpoints=self.grids
        )
        return transformers.LlavaNextProcessor(
            images, tokenizer, self.shape[0], "default", TEMPLATE, num_additional_image_tokens=1
        )


class LlavaOnevisionToy(Watching, LlavaNextToy):
    """With Qwen2 and SigLIP."""

    family, language_model, processor_class = "llava_onevision", "qwen2", "LlavaOnevisionProcessor"

    def config(self):
        return transformers.LlavaOnevisionConfig(
            text_config=self.text_config(),
            vision_config=transformers.SiglipVisionConfig(**self.vision_options(self.shape[0]), vision_use_head=False),
            image_token_index=IMAGE,
            video_token_index=VIDEO,
            image_grid_pinpoints=self.grids,
        )

    def video(self, seed):
        """Eight frames of four tokens, and the closing one."""
        return Sample(torch.full((33,), VIDEO), videos=(noise(8, 3, 24, 24, seed=seed),))

    def video_pixels(self, videos):
        return {"pixel_values_videos": torch.stack(videos)}

    def video_settings(self):
        return {"video_processor_type": "LlavaOnevisionVideoProcessor", "size": {"height": 24, "width": 24}}

    def processor(self, tokenizer):
        edge = 4 * self.side
        images = transformers.LlavaOnevisionImageProcessorPil(
            size={"height": edge, "width": edge}, image_grid_pinpoints=self.grids
        )
        return images_only(self.family)(images, tokenizer, None, (edge // self.shape[0]) ** 2, "full", VIDEO_TEMPLATE)


class SmolVLMToy(Watching, Idefics3Toy):
    family, processor_class = "smolvlm", "SmolVLMProcessor"

    def video_settings(self):
        edge = {"longest_edge": 4 * self.side}
        return {"video_processor_type": "SmolVLMVideoProcessor", "size": edge, "max_image_size": edge}


class Qwen25Toy(Watching, Toy):
    """Images differ in their number of tokens, as SmallVLM's do."""

    family, language_model, processor_class = "qwen2_5_vl", "qwen2_5_vl_text", "Qwen2_5_VLProcessor"
    image_token, video_token, has_axes = "<|image_pad|>", "<|video_pad|>", True

    def tower_options(self):
        return {"window_size": 16, "fullatt_block_indexes": [1], "tokens_per_second": 2}

    def config(self):
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
        tower = {"depth": 2, "num_heads": 2, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}
        return transformers.AutoConfig.for_model(
            self.family,
            text_config=self.text_config(rope_parameters=rope, head_dim=8).to_dict(),
            vision_config=tower | {"patch_size": 2, "initializer_range": 0.2} | self.tower_options(),
            image_token_id=IMAGE,
            video_token_id=VIDEO,
        )

    def image(self, seed):
        rows, columns = (size * self.side // 6 for size in SmallVLMToy.grids[(seed + seed // 10) % 4])
        ids = torch.tensor([*[IMAGE] * (rows * columns), SEPARATOR])
        return Sample(ids, (noise(1, 2 * rows, 2 * columns, 24, seed=seed),))

    def video(self, seed):
        """Five frames of 2 x 3 tokens."""
        return Sample(torch.tensor([*[VIDEO] * 30, SEPARATOR]), videos=(noise(5, 4, 6, 24, seed=seed),))

    def _flattened(self, media, pixels, grids):
        return {
            pixels: torch.cat([one.flatten(0, 2) for one in media]),
            grids: torch.tensor([one.shape[:3] for one in media]),
        }

    def pixels(self, samples):
        return self._flattened(
            [image for sample in samples for image in sample.tiles], "pixel_values", "image_grid_thw"
        )

    def video_pixels(self, videos):
        seconds = {"second_per_grid_ts": torch.full((len(videos),), 1.5)} if self.family == "qwen2_5_vl" else {}
        return self._flattened(videos, "pixel_values_videos", "video_grid_thw") | seconds

    def inputs(self, *samples, side="left"):
        inputs = super().inputs(*samples, side=side)
        return inputs | {"mm_token_type_ids": (inputs["input_ids"] == IMAGE) + 2 * (inputs["input_ids"] == VIDEO)}

    def encoded(self, model, inputs):
        rest = dict(inputs)
        images = model.get_image_features(rest.pop("pixel_values"), rest["image_grid_thw"])
        return rest | {"mm_encoder_outputs": {"image": images}}

    def video_settings(self):
        return {"video_processor_type": "Qwen2VLVideoProcessor", "patch_size": 2, "size": self.pixel_range}

    @property
    def pixel_range(self):
        return {"shortest_edge": 64, "longest_edge": 1024}

    def processor(self, tokenizer):
        images = transformers.Qwen2VLImageProcessorPil(patch_size=2, size=self.pixel_range)
        template = VIDEO_TEMPLATE.replace("<image>", f"{self.image_token} w12").replace("<video>", self.video_token)
        return images_only(self.family)(images, tokenizer, chat_template=template)


class Qwen3Toy(Qwen25Toy):
    """Its tower adds features after the first three layers, so the default stages fall before and among them."""

    family, language_model, processor_class = "qwen3_vl", "qwen3_vl_text", "Qwen3VLProcessor"

    def tower_options(self):
        return {"depth": 3, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1, 2]}

    def video(self, seed):
        """Text stands between the frames."""
        return Sample(torch.tensor([*[VIDEO] * 6, SEPARATOR] * 5), videos=super().video(seed).videos)

    def video_settings(self):
        return {"video_processor_type": "Qwen3VLVideoProcessor", "patch_size": 2, "size": self.pixel_range}


class Qwen2Toy(Qwen25Toy):
    family, language_model, processor_class = "qwen2_vl", "qwen2_vl_text", "Qwen2VLProcessor"

    def tower_options(self):
        return {"embed_dim": 16, "hidden_size": 32, "mlp_ratio": 2}


class Qwen3MoeToy(Qwen3Toy):
    """Two of its layers have no experts."""

    family, language_model = "qwen3_vl_moe", "qwen3_vl_moe_text"

    def text_config(self, **options):
        experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "mlp_only_layers": [1, 6]}
        return super().text_config(**options, **experts)


class Qwen35Toy(Qwen3Toy):
    """Three layers in four have linear attention."""

    family, language_model = "qwen3_5", "qwen3_5_text"
    usual_pruning = MappingProxyType({"method": "divprune", "keep": 1 / 3})

    def tower_options(self):
        return {"num_position_embeddings": 16}

    def text_config(self, rope_parameters, head_dim):
        rope = rope_parameters | {"partial_rotary_factor": 0.5}
        heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        sizes = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        return super().text_config(rope_parameters=rope, head_dim=2 * head_dim, **heads, **sizes)

    def processor(self, tokenizer):
        """transformers loads any tokenizer of this family as a BPE, which finds only the words that were added."""
        tokenizer.add_tokens([word for word in tokenizer.get_vocab() if word.startswith("w")])
        return super().processor(tokenizer)

    def save(self, folder):
        """Such a BPE drops the times between the frames, so a known token must part them."""
        settings = super().save(folder) / "tokenizer_config.json"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | {"vision_start_token": "<global-img>"}))
        return folder

    def adjust(self, weights):
        """At random, the state would forget a token within a few steps, and so hide most mistakes."""
        for name, weight in weights.items():
            if name.endswith("A_log"):
                weight.copy_(torch.linspace(0.005, 0.2, len(weight)).log())


class Qwen35MoeToy(Qwen35Toy):
    family, language_model = "qwen3_5_moe", "qwen3_5_moe_text"

    def text_config(self, **options):
        config, sizes = super().text_config(**options), ("moe_intermediate_size", "shared_expert_intermediate_size")
        config.update({"num_experts": 4, "num_experts_per_tok": 2, **dict.fromkeys(sizes, 12)})
        return config


class InternVLToy(Watching, Toy):
    """With Qwen3. An image is four tiles, of as many tokens in all as LLaVA's."""

    family, language_model, processor_class = "internvl", "qwen3", "InternVLProcessor"

    def config(self):
        vision = self.vision_options(patch=4) | {"use_qk_norm": True, "initializer_range": 0.2}
        return transformers.InternVLConfig(
            text_config=self.text_config(head_dim=8),
            vision_config=vision,
            image_token_id=IMAGE,
            image_seq_length=self.side**2 // 4,
            tie_word_embeddings=False,
        )

    def image(self, seed):
        tiles = tuple(self.tile(4 * seed + index).tiles[0] for index in range(4))
        return Sample(torch.tensor([*[IMAGE] * self.side**2, SEPARATOR]), tiles)

    pixel_values = LlavaToy.pixel_values

    def video_settings(self):
        return {"video_processor_type": "InternVLVideoProcessor", "size": self.tile_size}

    @property
    def tile_size(self):
        return {"height": 4 * self.side, "width": 4 * self.side}

    def processor(self, tokenizer):
        names = {"context_image_token": "<image>", "video_token": "<video>"}
        names |= {"start_image_token": "<global-img>", "end_image_token": "<fake_token_around_image>"}
        tokenizer = type(tokenizer)(
            tokenizer_object=tokenizer.backend_tokenizer, pad_token="<pad>", unk_token="<unk>", **names
        )
        images = transformers.GotOcr2ImageProcessorPil(size=self.tile_size, max_patches=4)
        return images_only(self.family)(images, tokenizer, None, self.side**2 // 4, VIDEO_TEMPLATE)


_TOYS = LlavaToy, Idefics3Toy, SmallVLMToy, MegrezOToy, LlavaNextToy, LlavaOnevisionToy, SmolVLMToy, Qwen25Toy, Qwen3Toy
_TOYS += Qwen2Toy, Qwen3MoeToy, Qwen35Toy, Qwen35MoeToy, InternVLToy
TOYS = {toy.family: toy for toy in _TOYS}


HYBRIDS = ("qwen3_5", "qwen3_5_moe")  # with linear attention
RELATIVES = ("qwen2_vl", "qwen3_vl_moe", *HYBRIDS, "internvl")  # they run only the tests marked `every_family`


def only_on(*families):
    """For a test whose subject is the same code in all families."""
    return pytest.mark.parametrize("toy", families, indirect=True, scope="session")
