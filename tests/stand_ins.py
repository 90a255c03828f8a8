"""Stand-ins for the stock class, for families that transformers lacks. Each is its LLaVA with another tower.

SmallVLM's shares no code with the package. Megrez-O's borrows our towers, which tests/plain_megrezo.py checks.
"""

from transformers import CLIPVisionConfig, LlavaConfig, LlavaForConditionalGeneration, LlavaModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from leanvlm import MegrezOModel


class PlainBackbone(LlavaModel):
    def get_image_features(self, pixel_values, pixel_attention_mask, spatial_shapes, **_):
        states = self.vision_tower(pixel_values, pixel_attention_mask, spatial_shapes).last_hidden_state
        sizes = [rows * columns for rows, columns in spatial_shapes.tolist()]
        features = self.multi_modal_projector(states[pixel_attention_mask == 1])
        return BaseModelOutputWithPooling(pooler_output=list(features.split(sizes)))


class PlainSmallVLM(LlavaForConditionalGeneration):
    def __init__(self, config):
        super().__init__(config)
        self.model = PlainBackbone(config)

    def forward(
        self,
        input_ids=None,
        pixel_values=None,
        pixel_attention_mask=None,
        spatial_shapes=None,
        attention_mask=None,
        position_ids=None,
        mm_encoder_outputs=None,
        logits_to_keep=0,
        **kwargs,
    ):
        if pixel_values is not None:
            images = self.model.get_image_features(pixel_values, pixel_attention_mask, spatial_shapes)
            mm_encoder_outputs = {"image": images}
        return super().forward(
            input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            mm_encoder_outputs=mm_encoder_outputs,
            logits_to_keep=logits_to_keep,
            **kwargs,
        )


def plain_config(config):
    return LlavaConfig(
        vision_config=config.vision_config, text_config=config.text_config, image_token_index=config.image_token_id
    )


class PlainMegrezBackbone(LlavaModel):
    def get_image_features(self, image_encoding, **_):
        return MegrezOModel.get_image_features(self.borrowed[0], image_encoding)


class PlainMegrezLlama(LlavaForConditionalGeneration):
    """It finds the image tokens by their ids, and never reads the bounds."""

    @classmethod
    def build(cls, config, text_config, image_token_id, attention):
        unused = CLIPVisionConfig(hidden_size=4, intermediate_size=4, num_hidden_layers=1, num_attention_heads=1)
        llava = LlavaConfig(vision_config=unused, text_config=text_config, image_token_index=image_token_id)
        model, ours = (
            cls._from_config(llava, attn_implementation=attention),
            MegrezOModel._from_config(config, attn_implementation=attention),
        )
        backbone = model.model = PlainMegrezBackbone(model.config)
        language_model, backbone.borrowed = backbone.language_model, [ours]
        del backbone.vision_tower, backbone.multi_modal_projector, backbone.language_model
        for name, module in ours.named_children():
            backbone.add_module(name, language_model if name == "language_model" else module)
        return model

    def get_image_features(self, image_encoding):
        return self.model.get_image_features(image_encoding)

    def encoded(self, kwargs):
        if image_encoding := kwargs.pop("image_encoding", None):
            kwargs["mm_encoder_outputs"] = {"image": self.model.get_image_features(image_encoding)}
        return {name: value for name, value in kwargs.items() if name not in ("audio_encoding", "mm_token_type_ids")}

    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **self.encoded(kwargs))

    def generate(self, *args, **kwargs):
        return super().generate(*args, **self.encoded(kwargs))
