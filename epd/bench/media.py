"""Synthetic files. Each is a function of its random generator alone."""

import io
import wave

import av
import numpy as np
from PIL import Image

FPS = 10
SAMPLE_RATE = 16_000


def _picture(rng: np.random.Generator, size: tuple[int, int]) -> np.ndarray:
    """Smooth colours under a little grain, so that it compresses about as a photo does."""
    colours = Image.fromarray(rng.integers(0, 240, (8, 8, 3), np.uint8)).resize(size, Image.Resampling.BILINEAR)
    return np.asarray(colours) + rng.integers(0, 16, (size[1], size[0], 1), np.uint8)


def image(rng: np.random.Generator, size: tuple[int, int]) -> bytes:
    file = io.BytesIO()
    Image.fromarray(_picture(rng, size)).save(file, "JPEG", quality=85)
    return file.getvalue()


def video(rng: np.random.Generator, size: tuple[int, int], seconds: float) -> bytes:
    """A silent H.264 pan with a key frame every two seconds."""
    file = io.BytesIO()
    picture = _picture(rng, size)
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", FPS, {"preset": "ultrafast", "g": str(2 * FPS), "threads": "1"})
        assert isinstance(stream, av.VideoStream)
        stream.width, stream.height = size
        for i in range(max(1, round(seconds * FPS))):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(picture, 2 * i, axis=1), format="rgb24")))
        container.mux(stream.encode(None))
    return file.getvalue()


def audio(rng: np.random.Generator, seconds: float) -> bytes:
    """A WAV of five notes a second, over faint noise."""
    num_samples = max(1, round(seconds * SAMPLE_RATE))
    note = SAMPLE_RATE // 5
    pitches = rng.uniform(100, 1000, num_samples // note + 1).repeat(note)[:num_samples]
    samples = 8000 * np.sin(2 * np.pi * pitches.cumsum() / SAMPLE_RATE) + rng.normal(0, 100, num_samples)
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        writer.writeframes(samples.astype("<i2").tobytes())
    return file.getvalue()
