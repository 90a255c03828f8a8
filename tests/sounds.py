"""Sounds and audio files for tests."""

import wave
from io import BytesIO

import numpy as np


def tone(seconds=1.0, rate=16000, pitch=440):
    return (0.5 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def babble(seconds, seed=0):
    """Noise that changes all the time, so that no two audio tokens are alike."""
    random, count = np.random.default_rng(seed), round(seconds * 16000)
    pitches = random.uniform(100, 6000, count // 320 + 1).repeat(320)[:count]
    return (0.3 * np.sin(2 * np.pi * pitches.cumsum() / 16000) + random.normal(0, 0.02, count)).astype(np.float32)


def wav(samples, rate=16000):
    """16-bit, by the standard library. `samples` is (samples,) or (samples, channels)."""
    file = BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((samples.shape[1] if samples.ndim > 1 else 1, 2, rate, 0, "NONE", ""))
        writer.writeframes((samples * 32768).round().astype("<i2").tobytes())
    return file.getvalue()


def encode(path, codec, samples, rate, layout="mono", **options):
    """By FFmpeg's encoders, with the same sound on every channel."""
    import av  # the GPU report runs without it

    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        planes = np.tile(samples, (av.AudioLayout(layout).nb_channels, 1))
        frame = av.AudioFrame.from_ndarray(planes, format="fltp", layout=layout)
        frame.rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path
