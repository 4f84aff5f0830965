"""Base class of the processors: plans media into units, and loads a unit from its source."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import msgspec

from modeling.loading.checkpoint import Checkpoint
from processors.fingerprint import take_fingerprint
from processors.inputs import Pixels, Samples
from processors.layout import Layout, Rows
from processors.loader import Loader
from processors.media.clip import Accelerator
from processors.media.frames import join_frames, split_frames
from processors.media.pages import probe_image_pages, probe_pages
from processors.media.recipes import Picture, Recipe, Size, Sound
from processors.media.sound import Codec, SoundTrack, probe_recording
from processors.media.speech import SPEECH_RATE, WINDOW, plan_windows
from processors.media.video import Video, has_sound
from processors.memo import Memo
from processors.options import MediaLimits, MediaOptions
from protocol.errors import SetupError
from protocol.units import Fingerprint, MediaError, Modality, TowerName, Unit

SPEECH_POSITIONS = 1500  # Whisper pads every window to this
LOW_DETAIL_PIXELS = 512 * 512
MAX_FPS = 1000  # which takes every frame
UNHEARD = "The video's sound was not used. To have it heard, send the same file again as an audio part."

Sources = dict[bytes, bytes]  # by their SHA-256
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
        self._loader = Loader(limits)
        self._plans = Memo[Layout](
            max_items=256, max_bytes=1 << 30, weigh=lambda layout: sum(map(len, layout.sources.values()))
        )

    def plan(self, modality: Modality, data: bytes, options: MediaOptions, cache_salt: str | None = None) -> Layout:
        """Cheap, and costs only a hash for media that was planned recently. No unit is shared between salts."""
        self._check_request(modality, options)
        name = self._name(data)

        def compute() -> Layout:
            if modality == "image":
                return self._lay_out_pages(probe_image_pages(data, self.limits), data, name, options)
            if modality == "video":
                return self._lay_out_video(data, options)
            sources: Sources = {}
            return _layout(self._plan_audio(data, sources, options), sources)

        return self._remember((modality, name, options), cache_salt, compute)

    def plan_document(self, data: bytes, options: MediaOptions, cache_salt: str | None = None) -> Layout:
        """Every page of a PDF or an image file, in place of one image's marker."""
        self._check_request("image", options)
        name = self._name(data)

        def compute() -> Layout:
            return self._lay_out_pages(probe_pages(data, self.limits), data, name, options)

        return self._remember(("document", name, options), cache_salt, compute)

    def plan_speech(
        self, data: bytes, cache_salt: str | None = None, language: str | None = None
    ) -> list[tuple[Unit, bytes]]:
        """The windows of a recording for the speech tower, in order, each with its source."""
        if not self.transcribes:
            raise MediaError("This server does not transcribe audio (--speech-to-text).")

        def compute() -> Layout:
            sources: Sources = {}
            pieces = []
            for start, stop, source in plan_windows(probe_recording(data, SPEECH_RATE, self.limits)):
                recipe = Sound(stop - start, speech=True, start=start, language=language)
                unit = self._unit(_add_source(source, sources), recipe)
                pieces.append(Rows(unit, offset=0, count=0, token_id=0, modality="audio"))
            return _layout(pieces, sources)

        layout = self._remember(("speech", self._name(data), language), cache_salt, compute)
        return [(rows.unit, layout.sources[rows.unit.source]) for rows in layout.pieces if isinstance(rows, Rows)]

    def read_recipe(self, unit: Unit) -> Recipe:
        """The unit may come from another machine, so it is checked before anything is decoded."""
        try:
            recipe: Recipe = msgspec.msgpack.decode(unit.recipe, type=Recipe)
        except msgspec.DecodeError:
            raise MediaError("The unit's recipe cannot be read.") from None
        if isinstance(recipe, Picture):
            self._loader.check(recipe)
        if unit != self._unit(unit.source, recipe):
            raise MediaError("The unit does not match its recipe.")
        return recipe

    def load(self, unit: Unit, source: bytes) -> Pixels | Samples:
        """Costly."""
        recipe = self.read_recipe(unit)
        if isinstance(recipe, Sound):
            return self._loader.load_sound(recipe, source)
        return self._loader.load_picture(recipe, unit.source, source, self.video_accelerator)

    # For a family to write. Planning a video or a recording puts the sources that it makes into `sources`.

    def _plan_still(self, size: Size, name: bytes, options: MediaOptions) -> Iterable[Piece]:
        """An image or a page of this upright size, from the source `name`."""
        raise MediaError("This model does not take images.")

    def _plan_video(self, data: bytes, sources: Sources, options: MediaOptions) -> Iterable[Piece]:
        raise MediaError("This model does not take video.")

    def _plan_audio(self, data: bytes, sources: Sources, options: MediaOptions) -> Iterable[Piece]:
        raise MediaError("This model does not take audio.")

    def _measure(self, recipe: Recipe) -> tuple[int, int] | None:
        """The unit's rows and cost, or None for a recipe that the family's towers cannot take."""
        return None

    # For a family to call.

    def _unit(self, source: bytes, recipe: Recipe) -> Unit:
        tower = _tower_of(recipe)
        measures = self._measure_speech(recipe) if tower == "speech" else self._measure(recipe)
        if measures is None:
            raise MediaError("The media would reach the model in a shape that it cannot take.")
        num_rows, cost = measures
        packed = msgspec.msgpack.encode(recipe)
        key = hashlib.sha256(msgspec.msgpack.encode((self.fingerprint, tower, source, packed))).digest()
        return Unit(key=key, source=source, tower=tower, recipe=packed, num_rows=num_rows, cost=cost)

    def _stretch_unit(self, track: SoundTrack, recipe: Sound, sources: Sources) -> Unit:
        source = track.cut(recipe.start, recipe.start + recipe.num_samples)
        return self._unit(_add_source(source, sources), recipe)

    def _sound_unit(self, wave: Any, sources: Sources, *, padded_ending: bool) -> Unit:
        """For a family that decodes while it plans."""
        codec = Codec("pcm_f32le", b"", 24_000, "mono")
        track = SoundTrack(codec, [(0, memoryview(wave.tobytes()))], len(wave), codec.rate, len(wave))
        return self._stretch_unit(track, Sound(len(wave), padded_ending=padded_ending), sources)

    def _video_units(self, video: Video, groups: list[list[int]], picture: Picture, sources: Sources) -> list[Unit]:
        """One unit for each group of frame indices, each frame treated as `picture` says."""
        units = []
        for clip, times_by_group in video.cut(groups):
            name = _add_source(clip, sources)
            units += [self._unit(name, msgspec.structs.replace(picture, frames=times)) for times in times_by_group]
        return units

    def _max_frames(self, options: MediaOptions, default: int | None) -> int:
        return min(options.max_frames or default or self.limits.max_video_frames, self.limits.max_video_frames)

    # The same for every family.

    def _remember(self, key: tuple[Any, ...], cache_salt: str | None, compute: Callable[[], Layout]) -> Layout:
        if not cache_salt:
            return self._plans.get(key, compute)
        salt = hashlib.sha256(cache_salt.encode(errors="surrogatepass")).digest()

        def compute_salted() -> Layout:
            layout = compute()
            return replace(layout, pieces=tuple(self._amend(piece, salt=salt) for piece in layout.pieces))

        return self._plans.get((*key, salt), compute_salted)

    def _amend(self, piece: Piece, **changes: Any) -> Piece:
        """The piece with these changes to its unit's recipe."""
        if not isinstance(piece, Rows):
            return piece
        recipe = msgspec.msgpack.decode(piece.unit.recipe, type=Recipe)
        return replace(piece, unit=self._unit(piece.unit.source, msgspec.structs.replace(recipe, **changes)))

    def _lay_out_pages(self, sizes: dict[int, Size], data: bytes, name: bytes, options: MediaOptions) -> Layout:
        if plan_image := getattr(self, "_plan_image", None):  # a family that probes the file itself
            return Layout(tuple(plan_image(data, name, options)), {name: data})
        pieces: list[Piece] = []
        for number, (index, size) in enumerate(sizes.items(), 1):
            if len(sizes) > 1:
                pieces.append(f"\nPage {number}:\n")
            pieces += [self._amend(piece, page=index) for piece in self._plan_still(size, name, options)]
        return Layout(tuple(pieces), {name: data})

    def _lay_out_video(self, data: bytes, options: MediaOptions) -> Layout:
        """A family samples by `fps` and `max_frames`, so every other way to ask for frames is put in those terms."""
        if frame_list := split_frames(data):
            data = join_frames(frame_list.images, options.fps or frame_list.rate)
            num_frames = options.num_frames or options.max_frames or -1
            options = msgspec.structs.replace(options, fps=None, num_frames=num_frames, do_sample_frames=False)
        if options.num_frames or options.do_sample_frames is False:
            options = msgspec.structs.replace(options, fps=options.fps or MAX_FPS)
        if options.num_frames:
            most = self.limits.max_video_frames if options.num_frames < 0 else options.num_frames
            options = msgspec.structs.replace(options, max_frames=min(most, options.max_frames or most))
        sources: Sources = {}
        layout = _layout(self._plan_video(data, sources, options), sources)
        is_heard = any(isinstance(piece, Rows) and piece.modality == "audio" for piece in layout.pieces)
        if is_heard or not has_sound(data, self.limits):
            return layout
        return replace(layout, notes=(UNHEARD,))

    def _measure_speech(self, recipe: Any) -> tuple[int, int] | None:
        fits = self.transcribes and 0 < recipe.num_samples <= WINDOW
        return (0, SPEECH_POSITIONS) if fits else None

    def _name(self, data: bytes) -> bytes:
        if not data:
            raise MediaError("The file is empty.")
        if len(data) > self.limits.max_media_bytes:
            raise MediaError(f"The file is larger than {self.limits.max_media_bytes:,} bytes (--max-media-bytes).")
        return hashlib.sha256(data).digest()

    def _check_request(self, modality: Modality, options: MediaOptions) -> None:
        if modality not in self.markers:
            raise MediaError(f"This model does not take {modality}.")
        ceilings = {
            "fps": MAX_FPS,
            "max_frames": self.limits.max_video_frames,
            "min_pixels": self.limits.max_image_pixels,
            "max_pixels": 1 << 40,
        }
        if options.num_frames != -1:
            ceilings["num_frames"] = self.limits.max_video_frames
        for name, ceiling in ceilings.items():
            value = getattr(options, name)
            if value is not None and not 0 < value <= ceiling:
                raise MediaError(f"{name} must be above 0 and at most {ceiling}.")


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


def _tower_of(recipe: Recipe) -> TowerName:
    if isinstance(recipe, Picture):
        return "vision"
    return "speech" if recipe.speech else "audio"


def _add_source(source: bytes, sources: Sources) -> bytes:
    name = hashlib.sha256(source).digest()
    sources[name] = source
    return name


def _layout(planned: Iterable[Piece], sources: Sources) -> Layout:
    """Keeps only the sources that a piece uses."""
    pieces = tuple(planned)
    used = {piece.unit.source for piece in pieces if isinstance(piece, Rows)}
    return Layout(pieces, {name: source for name, source in sources.items() if name in used})
