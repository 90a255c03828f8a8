"""How much one request may hold. The limit on an image's pixels is Pillow's own, `PIL.Image.MAX_IMAGE_PIXELS`."""

from dataclasses import dataclass, fields
from numbers import Real

from ...utils.checks import InputError

CHARACTERS_PER_TOKEN = 20  # prose has about four
IMAGES_OF_PIXELS = 2  # a prompt's images and chosen frames may be as large as so many images of the largest size


class PromptTooLong(InputError):
    """Clients know this one by a code, and shorten their history."""


def how_to_raise(name: str) -> str:
    """The end of an error message about the limit `name`."""
    return f"raise the limit with --max-{name.replace('_', '-')} (in Python, Limits.{name})."


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Input beyond these is refused before the work on it starts.

    Args:
        images: In one request. A clip or a video counts as one.
        audio_seconds: Of one clip, even if only its start is used.
        video_seconds: Of one video.
        prompt_tokens: With the media's tokens. By default the context length, less one for the answer.
    """

    images: int = 64
    audio_seconds: float = 7200
    video_seconds: float = 7200
    prompt_tokens: int | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not field.default and (not isinstance(value, Real) or not float(value) > 0):
                raise InputError(f"The limit {field.name} must be a number above 0; got {value!r}.")

    def check_count(self, count: int) -> None:
        if count > self.images:
            raise InputError(
                f"The request has {count} images, clips and videos, and the limit is {self.images}. "
                f"Give fewer, or {how_to_raise('images')}"
            )

    def most_tokens(self, context: int) -> int:
        return self.prompt_tokens or context - 1

    def check_tokens(self, count: int, context: int, what: str = "The prompt") -> None:
        if count > self.most_tokens(context):
            raise self._too_long(f"{what} has {count} tokens", context)

    def check_characters(self, text: str, context: int) -> None:
        """Refuse a huge text without tokenizing it."""
        if len(text) > CHARACTERS_PER_TOKEN * self.most_tokens(context):
            raise self._too_long(f"The text has {len(text)} characters", context)

    def _too_long(self, fact: str, context: int) -> InputError:
        bound = f"the limit is {self.prompt_tokens}" if self.prompt_tokens else f"the model reads {context}"
        return PromptTooLong(
            f"{fact}, and {bound} tokens. Give fewer images, frames, clips or words, or {how_to_raise('prompt_tokens')}"
        )


DEFAULT_LIMITS = Limits()
