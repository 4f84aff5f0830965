"""A model's files, from a folder or the hub. Files are fetched when they are first asked for, and never run."""

import json
import logging
import math
import re
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError, safe_open

from modeling.loading import hub
from modeling.options import ModelOptions
from modeling.registry import Family, find_dialects, find_family
from protocol.errors import SetupError

logger = logging.getLogger(__name__)

Config = dict[str, Any]

# Keys that hold numbers in every family's configs.
_NUMERIC = re.compile(
    r"(_eps|_epsilon|_factor|_theta|_mean|_std|_pixels|head_dim|hidden_size|intermediate_size)$|^num_.*(heads|layers)$"
)
_POSITIVE = re.compile(r"(num_\w*heads|_theta|patch_size|merge_size)$|^(hidden_size|max_pixels|longest_edge)$")
_SECTIONS = ("text_config", "vision_config", "audio_config", "rope_parameters", "rope_scaling")


class Checkpoint:
    def __init__(self, options: ModelOptions) -> None:
        self.options = options
        self.name = options.model
        folder = Path(options.model).expanduser()
        self._folder = folder if folder.is_dir() else None
        self._revision = options.revision
        self._has_cached_weights = False
        self._outage: str | None = None  # once set, only the cache is asked
        path = self.find("config.json")
        if path is None:
            reason = "A hub model needs HF_TOKEN if it is private."
            if constants.HF_HUB_OFFLINE:
                reason = f"HF_HUB_OFFLINE is set, and it is not in {constants.HF_HUB_CACHE}."
            raise SetupError(
                f"No model found at {self.name!r}. "
                f"Give a folder that holds config.json, or a hub name (owner/name). {reason}"
            )
        if self._folder is None:
            # Pinning the commit keeps all files to one version, and lets cached ones open without a request.
            self._revision = path.parent.name
            self._has_cached_weights = any(path.parent.glob("*.safetensors"))
        overrides = _numbers(_parse(options.hf_overrides or "{}", "--hf-overrides"))
        _check_values(overrides, "--hf-overrides")
        self.config: Config = _without_nulls(_merge(self.json("config.json"), overrides))
        if "quantization_config" not in self.config:
            self.config |= self._modelopt_config()
        self.dialects = find_dialects(self.config)
        if self.dialects:
            self.config = self.dialects.translate_config(self.config)

    def _modelopt_config(self) -> Config:
        """ModelOpt's older exports describe their quantisation only in a file of its own."""
        described = self.json("hf_quant_config.json", optional=True).get("quantization")
        return {"quantization_config": {"quant_method": "modelopt"} | described} if isinstance(described, dict) else {}

    @cached_property
    def family(self) -> Family:
        return find_family(self.config)

    def find(self, name: str) -> Path | None:
        """The local path of one of the model's files, or None if it has no such file."""
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise SetupError(f"{self.name} names a file outside its own folder: {name}")
        if self._folder is not None:
            return path if (path := self._folder / name).is_file() else None
        try:
            # The cache also records what a commit lacks. Asking again would cost half a minute when the hub is down.
            if name != "config.json" and not isinstance(
                try_to_load_from_cache(self.name, name, revision=self._revision), str | None
            ):
                return None
            return Path(hf_hub_download(self.name, name, revision=self._revision, local_files_only=bool(self._outage)))
        except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError) as error:
            self.check_hub(name, error)
            return None
        except (OSError, httpx.HTTPError) as error:  # a full disk, or a connection lost on the way
            cause = hub.why_unreachable(error) or error
            raise SetupError(f"Downloading {name} of {self.name} failed: {cause}") from None

    def check_hub(self, name: str, error: Exception) -> None:
        """A hub that fails has not said that a file is absent, and a model would start without its optional ones."""
        if outage := hub.why_unreachable(error):
            if not self._has_cached_weights:
                advice = "Check the network, HTTPS_PROXY and HF_ENDPOINT, or give a folder that holds the model."
                raise SetupError(f"{outage} It was asked for {name} of {self.name}. {advice}") from None
            logger.warning("%s Going on with the files of %s that are cached.", outage, self.name)
            self._outage = outage
        if isinstance(error, errors.GatedRepoError):
            raise SetupError(f"{self.name} is gated. Accept its terms on the hub, and set HF_TOKEN.") from None
        if isinstance(error, errors.RevisionNotFoundError):
            raise SetupError(f"{self.name} has no --revision {self._revision}.") from None
        for cause in (error, error.__cause__):
            if not isinstance(cause, errors.HfHubHTTPError):
                continue
            code = cause.response.status_code
            if code >= 500 or code == 429 or (name == "config.json" and code not in (401, 404)):
                raise SetupError(
                    f"The hub at {cause.response.url.host} answered HTTP {code} for {name} of {self.name}. "
                    "Try again, or set HF_HUB_OFFLINE=1 if the whole model has been downloaded."
                ) from None

    def is_local(self, name: str) -> bool:
        """Whether opening the file needs no download."""
        if self._folder is not None:
            return True
        return isinstance(try_to_load_from_cache(self.name, name, revision=self._revision), str)

    def download(self, names: Collection[str]) -> None:
        """Fetches these shards together, and once for all the ranks of a host."""
        hub.download_all(self.name, names, self.is_local, self.file)

    def has(self, name: str) -> bool:
        return self.find(name) is not None

    def shard(self, name: str) -> Any:
        """A mapped safetensors file, with `keys` and `get_tensor`."""
        try:
            return safe_open(self.file(name), "pt")
        except SafetensorError as error:
            raise SetupError(f"{name} of {self.name} is damaged or cut short: {error}") from None

    def file(self, name: str) -> Path:
        if (path := self.find(name)) is not None:
            return path
        if self._folder is None and (self._outage or constants.HF_HUB_OFFLINE):
            raise SetupError(f"{name} of {self.name} is not cached. {self._outage or 'HF_HUB_OFFLINE is set.'}")
        raise SetupError(f"{self.name} has no {name}.")

    def json(self, name: str, *, optional: bool = False) -> Config:
        path = self.find(name) if optional else self.file(name)
        found = {} if path is None else _parse(path.read_bytes(), f"{name} of {self.name}")
        if name.endswith("config.json") and name != "tokenizer_config.json":
            found = _numbers(found)
            _check_values(found, f"{name} of {self.name}")
        return found


def _parse(text: str | bytes, what: str) -> Config:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise SetupError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise SetupError(f"{what} must be a JSON object.")
    return value


def _numbers(value: Any) -> Any:
    """Other programs and people write 128 as 128.0 or "128"."""
    if isinstance(value, dict):
        return {key: _numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_numbers(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"-?\d+(\.\d+)?([eE][-+]?\d+)?", value):
        value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1 << 53 else value


def _check_values(config: Config, what: str) -> None:
    for key, value in config.items():
        if isinstance(value, dict):
            _check_values(value, what)
        elif value is not None and key in _SECTIONS:
            raise SetupError(f"{what} sets {key} to {value!r}, but it must be a JSON object.")
        elif isinstance(value, int | float) and value <= 0 and _POSITIVE.search(key):
            raise SetupError(f"{what} sets {key} to {value!r}, but it must be above 0.")
        elif value is not None and _NUMERIC.search(key):
            items = value if isinstance(value, list) else [value]
            if not all(isinstance(item, int | float) and math.isfinite(item) for item in items):
                raise SetupError(f"{what} sets {key} to {value!r}, but it must hold finite numbers.")


def _without_nulls(config: Config) -> Config:
    """For the language model, null and absent mean the same."""
    kept = {key: value for key, value in config.items() if value is not None}
    return kept | {key: _without_nulls(kept[key]) for key in ["text_config"] if isinstance(kept.get(key), dict)}


def _merge(base: Config, changes: Config) -> Config:
    nested = {
        k: _merge(base[k], v) for k, v in changes.items() if isinstance(v, dict) and isinstance(base.get(k), dict)
    }
    return base | changes | nested
