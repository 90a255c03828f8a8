"""Video files whose frames show their own number."""

from fractions import Fraction

import av
import numpy as np

WIDTH, HEIGHT, BITS = 64, 32, 8


def still(number):
    """Its upper half has a white bar for each bit of the number. The lower half is red."""
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    pixels[: HEIGHT // 2] = 255 * (number >> np.arange(BITS) & 1).repeat(WIDTH // BITS)[:, None]
    pixels[HEIGHT // 2 :, :, 0] = 255
    return pixels


def numbers(frames):
    bits = frames[:, HEIGHT // 4, WIDTH // BITS // 2 :: WIDTH // BITS, 1] > 127
    return (bits << np.arange(BITS)).sum(1).tolist()


def film(path, count=61, codec="libx264", rate=10, starts=None, rotation=0, aspect=None, b_frames=2, **options):
    """`starts` gives each frame's time, in frames."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=rate, width=WIDTH, height=HEIGHT, gop_size=12)
        stream.pix_fmt, stream.codec_context.max_b_frames = ("rgb8", 0) if codec == "gif" else ("yuv420p", b_frames)
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        if rotation:
            stream.set_display_rotation(rotation)
        for number, start in enumerate(starts or range(count)):
            frame = av.VideoFrame.from_ndarray(still(number))
            frame.pts, frame.time_base = start, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path
