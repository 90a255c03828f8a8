"""Compiling an engine's graphs before its first request."""

from PIL import Image

from .engine import Engine

SIDE = 512  # pixels


def warm_up(engine: Engine, batch_size: int) -> None:
    """With an image and without, alone and in a batch that grows and shrinks. Later sizes share these graphs."""
    text, shared = {"type": "text", "text": "What is this?"}, {"cache_salt": __name__, "allow_repetition": True}
    image = {"type": "image", "image": Image.radial_gradient("L").convert("RGB").resize((SIDE, SIDE))}
    with_image, alone = ([{"role": "user", "content": parts}] for parts in ([image, text], [text]))
    for messages in (with_image, alone):
        engine.answer(messages, max_new_tokens=3, eos_token_id=[], **shared)
    requests = [{"messages": with_image, "max_new_tokens": batch_size + 2} for _ in range(batch_size)]
    engine.answer_batch(requests, batch_size, eos_token_id=[], **shared)
    engine.feature_cache.clear()
