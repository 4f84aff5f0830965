"""Base class of the processors: plans media into units, and loads a unit from its source."""

import hashlib
from collections.abc import Callable, Hashable, Iterable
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
from processors.media.sound import SoundTrack, probe_recording
from processors.media.speech import SPEECH_RATE, WINDOW, plan_windows
from processors.media.video import Video, has_sound
from processors.memo import Memo
from processors.options import MediaLimits, MediaOptions
from protocol.errors import SetupError
from protocol.units import Fingerprint, MediaError, Modality, TowerName, Unit

SPEECH_POSITIONS = 1500  # Whisper pads every window to this
LOW_DETAIL_PIXELS = 512 * 512
UNHEARD = "The video's sound was not used. To have it heard, send the same file again as an audio part."

Sources = dict[bytes, bytes]  # by their SHA-256, which is called their name
Piece = str | int | Rows


class Processor:
    """On its own, serves a model that takes only text (and speech, as a transcript).

    A family passes its markers, writes a `_plan_*` method for each, and says in `_measure` what its towers return.
    Planning reads headers and packets, and is cheap. Loading decodes, and is costly.
    """

    takes_areas = False  # whether its `_plan_*` methods read `image_areas` and `video_areas`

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
        self._plans = Memo[Layout](max_items=256, max_bytes=1 << 30, weigh=_source_bytes)

    def plan(self, modality: Modality, data: bytes, options: MediaOptions, cache_salt: str | None = None) -> Layout:
        """Costs only a hash for media that was planned recently. No unit is shared between salts."""
        self._check_request(modality, options)
        name = self._name(data)

        def lay_out() -> Layout:
            if modality == "image":
                return self._lay_out_pages(probe_image_pages(data, self.limits), data, name, options)
            if modality == "video":
                return self._lay_out_video(data, options)
            sources: Sources = {}
            return _layout(self._plan_audio(data, sources, options), sources)

        return self._remember((modality, name, options), cache_salt, lay_out)

    def plan_document(self, data: bytes, options: MediaOptions, cache_salt: str | None = None) -> Layout:
        """Every page of a PDF or an image file, in place of one image's marker."""
        self._check_request("image", options)
        name = self._name(data)

        def lay_out() -> Layout:
            return self._lay_out_pages(probe_pages(data, self.limits), data, name, options)

        return self._remember(("document", name, options), cache_salt, lay_out)

    def plan_speech(
        self, data: bytes, cache_salt: str | None = None, language: str | None = None
    ) -> list[tuple[Unit, bytes]]:
        """The windows of a recording for the speech tower, in order, each with its source."""
        if not self.transcribes:
            raise MediaError("This server does not transcribe audio (--speech-to-text).")
        key = ("speech", self._name(data), language)
        layout = self._remember(key, cache_salt, lambda: self._lay_out_speech(data, language))
        return [(rows.unit, layout.sources[rows.unit.source]) for rows in layout.rows()]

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
        """`source` is the source's name."""
        if isinstance(recipe, Sound) and recipe.speech:
            measures = self._measure_speech(recipe)
        else:
            measures = self._measure(recipe)
        if measures is None:
            raise MediaError("The media would reach the model in a shape that it cannot take.")
        num_rows, cost = measures
        tower = _tower_of(recipe)
        packed = msgspec.msgpack.encode(recipe)
        key = hashlib.sha256(msgspec.msgpack.encode((self.fingerprint, tower, source, packed))).digest()
        return Unit(key=key, source=source, tower=tower, recipe=packed, num_rows=num_rows, cost=cost)

    def _sound_unit(self, track: SoundTrack, recipe: Sound, sources: Sources) -> Unit:
        """The unit for a stretch of the track, whose source holds only that stretch's packets."""
        source = track.cut(recipe.start, recipe.start + recipe.num_samples)
        return self._unit(_add_source(source, sources), recipe)

    def _video_units(self, video: Video, groups: list[list[int]], picture: Picture, sources: Sources) -> list[Unit]:
        """One unit for each group of frame indices, each frame treated as `picture` says."""
        units = []
        for clip, times_by_group in video.cut(groups):
            name = _add_source(clip, sources)
            for times in times_by_group:
                units.append(self._unit(name, msgspec.structs.replace(picture, frames=times)))
        return units

    def _max_frames(self, options: MediaOptions, default: int | None) -> int:
        """The request's number, else the checkpoint's, within the server's limit."""
        limit = self.limits.max_video_frames
        return min(options.max_frames or default or limit, limit)

    # The same for every family.

    def _remember(self, key: Hashable, cache_salt: str | None, lay_out: Callable[[], Layout]) -> Layout:
        """The recent layout under this key, or a new one. A salt goes into every recipe, and so into every key."""
        if not cache_salt:
            return self._plans.get(key, lay_out)
        salt = hashlib.sha256(cache_salt.encode(errors="surrogatepass")).digest()

        def lay_out_salted() -> Layout:
            layout = lay_out()
            return replace(layout, pieces=tuple(self._amend(piece, salt=salt) for piece in layout.pieces))

        return self._plans.get((key, salt), lay_out_salted)

    def _amend(self, piece: Piece, **changes: Any) -> Piece:
        """The piece with these changes to its unit's recipe."""
        if not isinstance(piece, Rows):
            return piece
        recipe = msgspec.msgpack.decode(piece.unit.recipe, type=Recipe)
        changed = msgspec.structs.replace(recipe, **changes)
        return replace(piece, unit=self._unit(piece.unit.source, changed))

    def _lay_out_pages(self, sizes: dict[int, Size], data: bytes, name: bytes, options: MediaOptions) -> Layout:
        """`sizes` is by each page's index in the file."""
        pieces: list[Piece] = []
        for number, (index, size) in enumerate(sizes.items(), 1):
            if len(sizes) > 1:
                pieces.append(f"\nPage {number}:\n")
            pieces += [self._amend(piece, page=index) for piece in self._plan_still(size, name, options)]
        return Layout(tuple(pieces), {name: data})

    def _lay_out_video(self, data: bytes, options: MediaOptions) -> Layout:
        if frame_list := split_frames(data):
            # The client has sampled already, and its `fps` says how far apart the frames are.
            data = join_frames(frame_list.images, options.fps or frame_list.rate)
            options = msgspec.structs.replace(options, fps=None, do_sample_frames=False)
        sources: Sources = {}
        layout = _layout(self._plan_video(data, sources, options.as_rate(self.limits)), sources)
        is_heard = any(rows.modality == "audio" for rows in layout.rows())
        if is_heard or options.use_audio_in_video is False or not has_sound(data, self.limits):
            return layout
        return replace(layout, notes=(UNHEARD,))

    def _lay_out_speech(self, data: bytes, language: str | None) -> Layout:
        """A transcript has no rows in the prompt, so the pieces only list the units."""
        track = probe_recording(data, SPEECH_RATE, self.limits)
        sources: Sources = {}
        pieces = []
        for start, stop, source in plan_windows(track):
            recipe = Sound(stop - start, speech=True, start=start, language=language)
            unit = self._unit(_add_source(source, sources), recipe)
            pieces.append(Rows(unit, offset=0, count=0, token_id=0, modality="audio"))
        return _layout(pieces, sources)

    def _measure_speech(self, recipe: Sound) -> tuple[int, int] | None:
        if self.transcribes and 0 < recipe.num_samples <= WINDOW:
            return 0, SPEECH_POSITIONS
        return None

    def _name(self, data: bytes) -> bytes:
        if not data:
            raise MediaError("The file is empty.")
        self.limits.check_file_size(len(data))
        return hashlib.sha256(data).digest()

    def _check_request(self, modality: Modality, options: MediaOptions) -> None:
        if modality not in self.markers:
            raise MediaError(f"This model does not take {modality}.")
        if (options.image_areas or options.video_areas) and not self.takes_areas:
            raise MediaError("This model cannot honour size, which is Qwen's. max_pixels bounds each image or frame.")
        options.check(self.limits)


def load_processor(checkpoint: Checkpoint, dtype: str, limits: MediaLimits) -> Processor:
    try:
        return checkpoint.family.processor_class()(checkpoint, dtype, limits)
    except KeyError as error:
        raise SetupError(f"The configs of {checkpoint.name} lack the media setting {error}.") from None


def pixel_ceiling(options: MediaOptions) -> int | None:
    """The most pixels that the request wants the model to see of an image or frame."""
    if options.detail == "low":
        return min(options.max_pixels or LOW_DETAIL_PIXELS, LOW_DETAIL_PIXELS)
    return options.max_pixels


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


def _source_bytes(layout: Layout) -> int:
    return sum(map(len, layout.sources.values()))


def _layout(planned: Iterable[Piece], sources: Sources) -> Layout:
    """Keeps only the sources that a piece uses."""
    pieces = tuple(planned)
    used = {piece.unit.source for piece in pieces if isinstance(piece, Rows)}
    return Layout(pieces, {name: source for name, source in sources.items() if name in used})
