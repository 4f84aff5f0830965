"""What every family's processor shares: planning media into units, and loading a unit from its source."""

import hashlib
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from modeling.loading.checkpoint import Checkpoint
from processors.fingerprint import take_fingerprint
from processors.inputs import Pixels, Samples
from processors.layout import Layout, Rows
from processors.media.audio import Wave, decode_recording, split_at_pauses
from processors.media.clip import Accelerator, ClipReader
from processors.media.image import check_size, decode_image
from processors.media.recipes import Picture, Recipe, Sound
from processors.media.video import Video
from processors.memo import Memo
from processors.options import MediaLimits, MediaOptions
from protocol.errors import SetupError
from protocol.units import Fingerprint, MediaError, Modality, TowerName, Unit

SPEECH_RATE, SPEECH_SECONDS, SPEECH_POSITIONS = 16_000, 30, 1500  # Whisper pads every window to this
LOW_DETAIL_PIXELS = 512 * 512

Piece = str | int | Rows


class Processor:
    """On its own, serves a model that takes only text (and speech, as a transcript).

    A family passes its markers, writes a `_plan_*` method for each, and says in `_measure` what its towers return.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: str,
        limits: MediaLimits,
        markers: dict[Modality, str] | None = None,
        settings: Any = None,
        tensors: dict[str, str] | None = None,
    ) -> None:
        self.limits = limits
        self.markers = markers or {}  # what the chat template writes for each modality that the model takes
        self.transcribes = "audio" not in self.markers and checkpoint.options.speech_to_text != "none"
        self.fingerprint: Fingerprint = take_fingerprint(checkpoint, dtype, settings, tensors or {}, self.transcribes)
        self.video_accelerator: Accelerator | None = None  # an encoder with a GPU may set it
        self._plans = Memo[Layout](256, 1 << 30, lambda layout: sum(map(len, layout.sources.values())))
        self._canvases = Memo[Image.Image](8, 128 << 20, lambda image: 4 * image.width * image.height)
        self._readers = Memo[ClipReader](4, 2 << 30, lambda reader: reader.num_bytes)

    def plan(self, modality: Modality, data: bytes, options: MediaOptions) -> Layout:
        """Cheap, and costs only a hash for media that was planned recently."""
        if modality not in self.markers:
            raise MediaError(f"This model does not take {modality}.")
        self._check_options(options)
        name = self._name(data)

        def compute() -> Layout:
            if modality == "image":
                return Layout(tuple(self._plan_image(data, name, options)), {name: data})
            sources: dict[bytes, bytes] = {}
            plan = self._plan_video if modality == "video" else self._plan_audio
            pieces = tuple(plan(data, sources, options))
            used = {piece.unit.source for piece in pieces if isinstance(piece, Rows)}
            return Layout(pieces, {name: source for name, source in sources.items() if name in used})

        return self._plans.get((modality, name, options), compute)

    def plan_speech(self, data: bytes) -> list[tuple[Unit, bytes]]:
        """The windows of a recording for the speech tower, in order, each with its source."""
        if not self.transcribes:
            raise MediaError("This server does not transcribe audio (--speech-to-text).")

        def compute() -> Layout:
            sources: dict[bytes, bytes] = {}
            windows = split_at_pauses(decode_recording(data, SPEECH_RATE, self.limits), SPEECH_RATE, SPEECH_SECONDS)
            units = [self._sound_unit(window, sources, speech=True) for window in windows]
            return Layout(tuple(Rows(unit, 0, 0, 0, "audio") for unit in units), sources)

        layout = self._plans.get(("speech", self._name(data)), compute)
        return [(rows.unit, layout.sources[rows.unit.source]) for rows in layout.pieces if isinstance(rows, Rows)]

    def read_recipe(self, unit: Unit) -> Recipe:
        """The unit may come from another machine, so it is checked before anything is decoded."""
        try:
            recipe: Recipe = msgspec.msgpack.decode(unit.recipe, type=Recipe)
        except msgspec.DecodeError:
            raise MediaError("The unit's recipe cannot be read.") from None
        if isinstance(recipe, Picture):
            self._check_picture(recipe)
        if unit != self._unit(unit.source, recipe):
            raise MediaError("The unit does not match its recipe.")
        return recipe

    def load(self, unit: Unit, source: bytes) -> Pixels | Samples:
        """Costly."""
        recipe = self.read_recipe(unit)
        if isinstance(recipe, Sound):
            if len(source) != 4 * recipe.num_samples:
                raise MediaError("The unit does not match its source.")
            return Samples(np.frombuffer(source, "<f4").astype(np.float32), recipe.padded_ending)
        frames = np.stack([np.asarray(image) for image in self._draw(recipe, unit.source, source)])
        return Pixels(frames, height=recipe.size[1], width=recipe.size[0])

    # For a family to write. Planning a video or a recording puts the sources that it makes into `sources`.

    def _plan_image(self, data: bytes, name: bytes, options: MediaOptions) -> Iterable[Piece]:
        raise MediaError("This model does not take images.")

    def _plan_video(self, data: bytes, sources: dict[bytes, bytes], options: MediaOptions) -> Iterable[Piece]:
        raise MediaError("This model does not take video.")

    def _plan_audio(self, data: bytes, sources: dict[bytes, bytes], options: MediaOptions) -> Iterable[Piece]:
        raise MediaError("This model does not take audio.")

    def _measure(self, recipe: Recipe) -> tuple[int, int] | None:
        """The unit's rows and cost, or None for a recipe that the family's towers cannot take."""
        return None

    # For a family to call.

    def _unit(self, source: bytes, recipe: Recipe) -> Unit:
        tower: TowerName
        if isinstance(recipe, Sound) and recipe.speech:
            fits = self.transcribes and 0 < recipe.num_samples <= SPEECH_RATE * SPEECH_SECONDS
            tower, measures = "speech", (0, SPEECH_POSITIONS) if fits else None
        else:
            tower, measures = "audio" if isinstance(recipe, Sound) else "vision", self._measure(recipe)
        if measures is None:
            raise MediaError("The media would reach the model in a shape that it cannot take.")
        packed = msgspec.msgpack.encode(recipe)
        key = hashlib.sha256(msgspec.msgpack.encode((self.fingerprint, tower, source, packed))).digest()
        return Unit(key, source, tower, packed, *measures)

    def _sound_unit(self, wave: Wave, sources: dict[bytes, bytes], **flags: bool) -> Unit:
        source = wave.astype("<f4", copy=False).tobytes()
        sources[name := hashlib.sha256(source).digest()] = source
        return self._unit(name, Sound(len(wave), **flags))

    def _video_units(
        self, video: Video, groups: list[list[int]], picture: Picture, sources: dict[bytes, bytes]
    ) -> list[Unit]:
        """One unit for each group of frame indices, each frame treated as `picture` says."""
        units = []
        for clip, times_by_group in video.cut(groups):
            sources[name := hashlib.sha256(clip).digest()] = clip
            units += [self._unit(name, msgspec.structs.replace(picture, frames=times)) for times in times_by_group]
        return units

    def _max_frames(self, options: MediaOptions, default: int | None) -> int:
        return min(options.max_frames or default or self.limits.max_video_frames, self.limits.max_video_frames)

    def _name(self, data: bytes) -> bytes:
        if not data:
            raise MediaError("The file is empty.")
        if len(data) > self.limits.max_media_bytes:
            raise MediaError(f"The file is larger than {self.limits.max_media_bytes:,} bytes (--max-media-bytes).")
        return hashlib.sha256(data).digest()

    def _check_options(self, options: MediaOptions) -> None:
        ceilings = {
            "fps": 1000,
            "max_frames": self.limits.max_video_frames,
            "min_pixels": self.limits.max_image_pixels,
            "max_pixels": 1 << 40,
        }
        for name, ceiling in ceilings.items():
            if (value := getattr(options, name)) is not None and not 0 < value <= ceiling:
                raise MediaError(f"{name} must be above 0 and at most {ceiling}.")

    def _check_picture(self, recipe: Picture) -> None:
        for size in (recipe.size, *recipe.resizes):
            check_size(size, self.limits)
        fits = len(recipe.resizes) <= 4
        if recipe.tile:
            left, top, right, bottom = recipe.tile
            width, height = recipe.resizes[-1] if recipe.resizes else (0, 0)
            fits &= 0 <= left < right <= width and 0 <= top < bottom <= height and not recipe.frames
        if not fits:
            raise MediaError("The unit's recipe is out of bounds.")

    def _draw(self, recipe: Picture, name: bytes, source: bytes) -> list[Image.Image | np.ndarray]:
        def resize(image: Image.Image) -> Image.Image:
            for size in recipe.resizes:
                image = image if image.size == size else image.resize(size, recipe.resample)
            return image

        def still() -> Image.Image:
            return resize(decode_image(source, recipe.alpha, self.limits))

        if recipe.frames:
            reader = self._readers.get(name, lambda: ClipReader(source, self.limits, self.video_accelerator))
            if not recipe.resizes:
                return list(reader.read_arrays(recipe.frames, recipe.alpha))
            return [resize(image) for image in reader.read(recipe.frames, recipe.alpha)]
        if recipe.tile:
            canvas = self._canvases.get((name, recipe.alpha, recipe.resizes, recipe.resample), still)
            return [canvas.crop(recipe.tile).resize(recipe.size, recipe.resample)]
        return [still()]


def load_processor(checkpoint: Checkpoint, dtype: str, limits: MediaLimits) -> Processor:
    try:
        return checkpoint.family.processor_class()(checkpoint, dtype, limits)
    except KeyError as error:
        raise SetupError(f"The configs of {checkpoint.name} lack the media setting {error}.") from None


def pixel_ceiling(options: MediaOptions) -> int | None:
    """The most pixels that the request wants the model to see of an image or frame."""
    ceilings = [options.max_pixels, LOW_DETAIL_PIXELS if options.detail == "low" else None]
    return min(filter(None, ceilings), default=None)


def refuse_options(options: MediaOptions, *names: str) -> None:
    for name in names:
        if getattr(options, name):
            raise MediaError(f"This model cannot honour {name}.")
