"""Loading: follows a unit's recipe, from its source to the pixels or samples that a tower takes."""

import numpy as np
from PIL import Image

from processors.inputs import Pixels, Samples
from processors.media.clip import Accelerator, ClipReader
from processors.media.image import check_size, resize
from processors.media.open_clips import OpenClips
from processors.media.pages import Pages
from processors.media.recipes import Picture, Sound
from processors.media.sound import load_track
from processors.media.speech import read_window
from processors.memo import Memo
from processors.options import MediaLimits
from protocol.units import MediaError

MAX_RESIZES = 4


class Loader:
    """Keeps what neighbouring units share: the image that tiles are cut from, and the decoder of a clip."""

    def __init__(self, limits: MediaLimits) -> None:
        self._limits = limits
        self._pages = Pages(limits)
        self._canvases = Memo[Image.Image](
            max_items=8, max_bytes=128 << 20, weigh=lambda image: 4 * image.width * image.height
        )
        self._readers = OpenClips(max_idle=32, max_idle_bytes=2 << 30)

    def check(self, recipe: Picture) -> None:
        for size in (recipe.size, *recipe.resizes):
            check_size(size, self._limits)
        fits = len(recipe.resizes) <= MAX_RESIZES and 0 <= recipe.page < self._limits.max_document_pages
        if recipe.tile:
            left, top, right, bottom = recipe.tile
            width, height = recipe.resizes[-1] if recipe.resizes else (0, 0)
            fits &= 0 <= left < right <= width and 0 <= top < bottom <= height and not recipe.frames
        if not fits:
            raise MediaError("The unit's recipe is out of bounds.")

    def load_sound(self, recipe: Sound, source: bytes) -> Samples:
        track = load_track(source)
        stop = recipe.start + recipe.num_samples
        if stop <= 0 or recipe.start >= track.num_samples:
            raise MediaError("The unit does not match its source.")
        longest = self._limits.max_audio_seconds
        if track.num_samples > longest * track.rate + 1:
            raise MediaError(f"The sound is longer than {longest:g} seconds (--max-audio-seconds).")
        if not recipe.speech:
            return Samples(track.read(recipe.start, stop), recipe.padded_ending)
        return Samples(read_window(track, recipe.start, stop), language=recipe.language)

    def load_picture(self, recipe: Picture, name: bytes, source: bytes, accelerator: Accelerator | None) -> Pixels:
        """`name` is the source's."""
        if recipe.frames:
            with self._readers.reading(name, lambda: ClipReader(source, self._limits, accelerator)) as reader:
                frames = self._read_frames(recipe, reader)
        elif recipe.tile:
            key = (name, recipe.page, recipe.alpha, recipe.resizes, recipe.resample, recipe.salt)
            canvas = self._canvases.get(key, lambda: self._draw(recipe, name, source))
            frames = [np.asarray(resize(canvas.crop(recipe.tile), recipe.size, recipe.resample))]
        else:
            frames = [np.asarray(self._draw(recipe, name, source))]
        width, height = recipe.size
        return Pixels(np.stack(frames), height=height, width=width)

    def _read_frames(self, recipe: Picture, reader: ClipReader) -> list[np.ndarray]:
        if not recipe.resizes:
            return list(reader.read_arrays(recipe.frames, recipe.alpha))
        return [np.asarray(_resize(image, recipe)) for image in reader.read(recipe.frames, recipe.alpha)]

    def _draw(self, recipe: Picture, name: bytes, source: bytes) -> Image.Image:
        return _resize(self._pages.draw(name, source, recipe.page, recipe.alpha), recipe)


def _resize(image: Image.Image, recipe: Picture) -> Image.Image:
    for size in recipe.resizes:
        image = resize(image, size, recipe.resample)
    return image
