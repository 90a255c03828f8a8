import struct
import sys
import tracemalloc
from io import BytesIO

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from leanvlm import load_audio, read_audio
from leanvlm.processors.media import audio_decoding, audio_reading
from leanvlm.processors.media.input_limits import Limits
from tests.sounds import babble, encode, tone, wav

WAVS = ["pcm_u8", "pcm_s16le", "pcm_s24le", "pcm_s32le", "pcm_f32le", "pcm_f64le"]
COMPRESSED = [("mp3", "mp3"), ("m4a", "aac"), ("flac", "flac"), ("ogg", "libopus"), ("webm", "libopus")]


def assert_tone(samples, seconds=1.0, pitch=440, error=0.02, slack=0):
    """Away from the ends, where a filter or a codec may ring."""
    assert samples.dtype == np.float32
    assert abs(len(samples) - seconds * 16000) <= slack
    middle = slice(1600, int(seconds * 16000) - 1600)
    np.testing.assert_allclose(samples[middle], tone(seconds, pitch=pitch)[middle], atol=error)


def test_16_bit_samples_are_divided_by_32768():
    values = np.array([-32768, -1, 0, 1, 32767]) / 32768
    assert load_audio(wav(values)).tolist() == values.tolist()
    assert len(load_audio(wav(tone()), sample_rate=8000)) == 8000


@pytest.mark.parametrize("codec", WAVS)
@pytest.mark.parametrize(("rate", "layout"), [(16000, "mono"), (44100, "stereo"), (96000, "5.1")])
def test_wav_needs_no_extra(tmp_path, monkeypatch, codec, rate, layout):
    path = encode(tmp_path / "größe 1.WAV", codec, tone(1, rate), rate, layout)
    monkeypatch.setitem(sys.modules, "av", None)
    assert_tone(read_audio(path), error=0.01 if codec == "pcm_u8" else 1e-4)


@pytest.mark.parametrize(("suffix", "codec"), [*COMPRESSED, ("wav", "pcm_mulaw"), ("aiff", "pcm_s16be")])
def test_other_formats_need_pyav_and_no_program(tmp_path, monkeypatch, suffix, codec):
    path = encode(tmp_path / f"clip.{suffix}", codec, tone(1, 48000), 48000, "stereo")
    monkeypatch.setenv("PATH", "")
    for source in (path, path.read_bytes()):
        assert_tone(read_audio(source), error=0.05, slack=400)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ValueError, match=rf"clip\.{suffix} is not a PCM .*pip install av"):
        read_audio(path)


def test_every_kind_of_source(tmp_path):
    loud = tone(1, 8000)
    (tmp_path / "clip.wav").write_bytes(wav(loud, 8000))
    file, stereo, whole = BytesIO(wav(loud, 8000)), np.stack([2 * loud, 0 * loud]), (loud * 32768).astype(np.int16)
    for source in (
        *(tmp_path / "clip.wav", str(tmp_path / "clip.wav"), file.getvalue(), file, file, wav(stereo.T / 1.0001, 8000)),
        *((loud, 8000), (8000, loud), [loud, 8000.0], {"array": loud, "sampling_rate": 8000, "path": None}),
        *((stereo, 8000), (stereo.T, 8000), (torch.tensor(stereo), 8000), (whole, 8000), (loud.tolist(), 8000)),
        tone(),
    ):
        assert_tone(read_audio(source), error=1e-3)
    assert_tone(read_audio(loud, array_rate=8000), error=1e-3)
    assert (file.tell(), loud.tolist()) == (0, tone(1, 8000).tolist())


@settings(max_examples=25)
@given(st.sampled_from([8000, 11025, 22050, 44100, 48000]) | st.integers(4000, 200_000), st.floats(0.02, 0.88))
def test_any_rate_keeps_the_band(rate, share):
    pitch = share * min(rate, 16000) / 2
    assert_tone(read_audio((tone(1, rate, pitch), rate)), pitch=pitch, error=1e-3)


@pytest.mark.parametrize(("rate", "pitch"), [(44100, 8100), (48000, 12000), (22050, 10000)])
def test_nothing_folds_back_from_above_the_band(rate, pitch):
    assert np.abs(read_audio((tone(1, rate, pitch), rate))[800:-800]).max() < 1e-4


def test_the_end_does_not_wrap_round_into_the_start():
    assert np.abs(read_audio((np.concatenate([np.zeros(4410), np.ones(4410)]), 44100))[:100]).max() < 1e-5


def test_wavs_as_programs_write_them():
    plain = wav(tone())
    piped = plain[:4] + b"\xff" * 4 + plain[8:40] + struct.pack("<I", 0x7FFFF000) + plain[44:]
    unfinished = plain[:40] + bytes(4) + plain[44:]
    tagged = plain[:36] + b"LIST\3\0\0\0abc\0" + plain[36:] + b"id3 \4\0\0\0tags"
    for content in (piped, unfinished, tagged):
        assert np.array_equal(read_audio(content), read_audio(plain))


@pytest.mark.parametrize(("suffix", "codec"), [("wav", "pcm_s16le"), ("flac", "flac")])
def test_a_long_clip_is_cut_with_a_warning(tmp_path, suffix, codec):
    path = encode(tmp_path / f"long.{suffix}", codec, tone(3, 44100), 44100)
    with pytest.warns(UserWarning, match=rf"long\.{suffix} is longer than 1 seconds"):
        assert_tone(read_audio(path, max_seconds=1))


@pytest.mark.filterwarnings("error")
def test_silence_and_a_clip_of_exactly_the_limit_are_fine():
    assert read_audio(wav(np.zeros(44100), 44100), max_seconds=1).tolist() == [0] * 16000


@pytest.mark.parametrize(("suffix", "codec"), [("wav", "pcm_s16le"), *COMPRESSED[:3]])
@pytest.mark.parametrize("share", [0.0005, 0.5, 0.85])
@pytest.mark.parametrize("options", [{}, {"movflags": "faststart"}], ids=str)
def test_a_cut_off_file(tmp_path, suffix, codec, share, options):
    path = encode(tmp_path / f"cut.{suffix}", codec, babble(3), 16000, **options)
    path.write_bytes(path.read_bytes()[: max(20, int(share * path.stat().st_size))])
    with pytest.raises(ValueError, match=rf"cut\.{suffix} .*cut off"):
        read_audio(path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("suffix", "codec", "rate", "layout"),
    [
        ("mp3", "mp3", 48000, "stereo"),
        ("mp3", "mp3", 22050, "mono"),
        ("aac", "aac", 32000, "mono"),
        ("ts", "aac", 48000, "stereo"),
        ("ogg", "libopus", 48000, "stereo"),
        ("flac", "flac", 48000, "stereo"),
    ],
)
def test_joined_files_are_heard_to_their_end(tmp_path, suffix, codec, rate, layout):
    first = encode(tmp_path / f"a.{suffix}", codec, tone(1, 48000), 48000, "stereo")
    second = encode(tmp_path / f"b.{suffix}", codec, tone(2, rate, 1000), rate, layout)
    samples = read_audio(first.read_bytes() + second.read_bytes())
    assert len(samples) / 16000 == pytest.approx(3, abs=0.2)
    assert [np.abs(np.fft.rfft(part, 16000)).argmax() for part in (samples[:12000], samples[-12000:])] == [440, 1000]


def test_what_follows_the_sound(tmp_path):
    content = encode(tmp_path / "a.mp3", "mp3", tone(), 16000).read_bytes()
    assert_tone(read_audio(content + bytes(20_000)), error=0.05, slack=400)
    with pytest.warns(UserWarning, match="as joined WAV files do"):
        assert_tone(read_audio(wav(tone()) * 2))
    mono, stereo = (
        encode(tmp_path / "a.ogg", "libopus", tone(), 16000, one).read_bytes() for one in ("mono", "stereo")
    )
    with pytest.raises(ValueError, match="joined Ogg files of unlike"):
        read_audio(mono + stereo)


@pytest.mark.parametrize(("suffix", "codec"), [("wav", "pcm_s24le"), ("flac", "flac")])
def test_a_long_clip_takes_little_more_memory_than_its_result(tmp_path, monkeypatch, suffix, codec):
    sound = np.tile(tone(1, 44100, 7000), 60)
    path = encode(tmp_path / f"long.{suffix}", codec, sound, 44100, "stereo")
    monkeypatch.setattr(audio_reading, "BLOCK_SAMPLES", 1)
    monkeypatch.setattr(audio_decoding, "BLOCK_BYTES", 100_000)
    tracemalloc.start()
    samples, (_, peak) = read_audio(path), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < samples.nbytes + sound.nbytes
    assert_tone(samples, 60, 7000, error=1e-4)  # so there are no seams between the blocks


def test_a_playlist_opens_nothing_else(tmp_path, server):
    address, asked = server
    (tmp_path / "clip.wav").write_bytes(wav(tone()))
    (tmp_path / "a.m3u8").write_text(
        f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{address}/clip.wav\n#EXT-X-ENDLIST\n"
    )
    (tmp_path / "b.txt").write_text("ffconcat version 1.0\nfile clip.wav\n")
    for name in ("a.m3u8", "b.txt"):
        with pytest.raises(ValueError, match=f"{name} is not audio"):
            read_audio(tmp_path / name)
    with pytest.raises(ValueError, match="allow_urls=True"):
        read_audio(f"{address}/clip.wav")
    assert not asked
    assert_tone(read_audio(f"{address}/clip.wav", allow_urls=True))


def test_what_is_no_sound(tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "header.wav").write_bytes(wav(np.zeros(0)))
    (tmp_path / "text.mp3").write_text("not a sound " * 99)
    Image.effect_noise((64, 64), 50).save(tmp_path / "photo.png")
    for source, reason in [
        (tmp_path / "empty.wav", "empty.wav is empty"),
        (tmp_path / "header.wav", "header.wav holds no sound"),
        (tmp_path / "text.mp3", "text.mp3 is (not audio|cut off or damaged)"),
        (tmp_path / "photo.png", "photo.png is not audio"),
        (tmp_path / "absent.wav", "no audio clip file .*absent.wav"),
        (np.zeros(0), "holds no sound"),
        (np.zeros((2, 3, 4)), r"shape \(2, 3, 4\)"),
        (np.full(9, np.nan), "size nan"),
        (np.full(9, 20000.0), "from -1 to 1"),
        (np.arange(9), "holds int64"),
        ((tone(), 0), "rate of 0"),
        ({"array": tone()}, "'sampling_rate'"),
        (3, "from a int"),
    ]:
        with pytest.raises(ValueError, match=reason):
            read_audio(source)


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(12, 47), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_spoilt_header_gives_sound_or_a_value_error(changes):
    content = bytearray(wav(tone(0.05)))
    for place, value in changes:
        content[place] = value
    try:
        assert np.isfinite(read_audio(content)).all()
    except ValueError as error:
        assert str(error).startswith("The audio clip given as 1644 bytes")


@pytest.mark.parametrize("kind", ["wav", "flac", "piped flac", "array"])
def test_a_clip_over_the_limit_is_refused(tmp_path, kind):
    source = {"wav": wav(tone(3)), "array": tone(3)}.get(kind)
    if source is None:
        source = bytearray(encode(tmp_path / "a.flac", "flac", tone(3), 16000).read_bytes())
    if kind == "piped flac":
        source[22:26] = bytes(4)  # its number of samples
    with pytest.raises(ValueError, match=r"longer than 2 seconds.*Limits\.audio_seconds"):
        read_audio(source, max_seconds=None if kind == "piped flac" else 1, limits=Limits(audio_seconds=2))
    assert len(read_audio(source, limits=Limits(audio_seconds=3))) == 48000
