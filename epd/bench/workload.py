"""The requests of a run, as bytes ready to send, and when each is due."""

import base64
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from tqdm import tqdm

from epd.bench import media
from epd.bench.options import KINDS, WorkloadOptions

Json = dict[str, Any]

# Each is one token in the common vocabularies.
_WORDS = (
    "time year people way day man thing woman life child world school state family group country problem hand part "
    "place case week company system program question work number night point home water room mother area money story "
    "fact month lot right study book eye job word side kind head house friend father power hour game line end law car "
    "city name team"
)


@dataclass(frozen=True)
class Dialect:
    """What one server takes."""

    model: str
    token_ids: tuple[int, int] | None = None  # the lowest and highest to put in a prompt; None where only chat works
    extensions: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    kind: str
    route: str
    body: bytes


def request(dialect: Dialect, kind: str, fields: Json) -> Request:
    body = {"model": dialect.model, "stream": True, "temperature": 0, **dialect.extensions, **fields}
    return Request(kind, "completions" if "prompt" in fields else "chat/completions", msgspec.json.encode(body))


class Workload:
    """Everything follows from the seed. Warm-up requests share no prompt and no file with timed ones."""

    def __init__(self, options: WorkloadOptions, dialect: Dialect, seed: int) -> None:
        self._options = options
        self._dialect = dialect
        self._seed = seed

    def warmups(self, count: int) -> list[Request]:
        return [self._request(kind, i, timed=False) for kind in self._options.shares() for i in range(count)]

    def requests(self) -> list[Request]:
        """The kinds come in their shares, to the nearest request, and in a random order."""
        shares = self._options.shares()
        count = self._options.num_prompts
        edges = np.rint(np.cumsum([0, *shares.values()]) / sum(shares.values()) * count).astype(int)
        kinds = self._rng(0).permutation(np.repeat(list(shares), np.diff(edges))).tolist()
        seen = Counter[str]()
        numbers = []
        for kind in kinds:
            numbers.append(seen[kind])
            seen[kind] += 1
        with ThreadPoolExecutor() as threads:
            made = threads.map(self._request, kinds, numbers)
            return list(tqdm(made, "Making requests", count, leave=False, disable=None))

    def arrivals(self, rate: float | None) -> list[float]:
        """Seconds from the start. Poisson gaps are scaled to their mean, so that a short run has the rate asked."""
        count = self._options.num_prompts
        if rate is None:
            return [0.0] * count
        times = np.cumsum([0, *self._rng(1).exponential(size=count)])
        return list(map(float, times[:-1] / times[-1] * count / rate))

    def _rng(self, *path: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=path))

    def _request(self, kind: str, number: int, timed: bool = True) -> Request:
        options = self._options
        rng = self._rng(2, timed, KINDS.index(kind), number)
        fields: Json = {"max_tokens": options.output_len}
        if kind == "text" and self._dialect.token_ids:
            fields["prompt"] = rng.integers(*self._dialect.token_ids, options.input_len, endpoint=True).tolist()
        else:
            content: str | list[Json] = " ".join(rng.choice(_WORDS.split(), options.input_len))
            if kind != "text":
                files = range(number * options.media_per_request, (number + 1) * options.media_per_request)
                content = [*(self._part(kind, file, timed) for file in files), {"type": "text", "text": content}]
            fields["messages"] = [{"role": "user", "content": content}]
        return request(self._dialect, kind, fields | options.extras())

    def _part(self, kind: str, file: int, timed: bool) -> Json:
        options = self._options
        rng = self._rng(3, timed, KINDS.index(kind), file % options.distinct_media if options.distinct_media else file)
        if kind == "audio":
            data = _base64(media.audio(rng, options.media_seconds))
            return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
        if kind == "video":
            data = _base64(media.video(rng, options.size(kind), options.media_seconds))
            return {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{data}"}}
        data = _base64(media.image(rng, options.size(kind)))
        detail = {"detail": options.image_detail} if options.image_detail else {}
        return {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{data}", **detail}}


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
