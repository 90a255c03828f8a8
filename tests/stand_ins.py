"""SmallVLM without pruning, made of transformers' own classes: LLaVA, with the tower called as SigLIP2 wants it.

It shares no code with the package, and stands in where other families have a stock class.
"""

from transformers import LlavaConfig, LlavaForConditionalGeneration, LlavaModel
from transformers.modeling_outputs import BaseModelOutputWithPooling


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
