"""Text to token ids and back, from a checkpoint's data files alone."""

import base64
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, groupby
from os.path import commonprefix
from pathlib import Path
from typing import Any

import llguidance
import tiktoken
import tokenizers

from modeling.loading.checkpoint import Checkpoint, Config
from modeling.registry import find_markup
from protocol.errors import SetupError

# Placed inside a control token's spelling, this keeps it text, and is itself never tokenised. It is a lone surrogate,
# which no valid UTF-8 can hold.
BREAK = "\ud800"

_REASONING_TAGS = ("<think>", "</think>")
_WINDOW_CHARACTERS = 1 << 16

# The tokenizers library takes about 100 bytes a character, so a long text goes to it in pieces. Every split expression
# ends a word where a letter or digit meets one of these marks, so a cut there changes no token.
_PIECE_CHARACTERS = 100_000
_WORD_END = re.compile(r'[^\W_](?=[\s,.;"+，。])')

# Kimi's checkpoints hold their split expression only in Python source, which is never run.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CLITIC = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_SPLIT = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_CLITIC}|{_LEAD}{_UPPER}+{_LOWER}*{_CLITIC}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_KIMI_NUM_ADDED = 256
_KIMI_PIECE = 400_000
_KIMI_RUN = 25_000


def any_of(strings: Iterable[str]) -> str:
    """A regular expression for the longest of `strings` that matches."""
    ordered = sorted(set(strings))
    return _branches(ordered) if ordered else "(?!)"


def _branches(strings: list[str]) -> str:
    """Written as a tree, since hundreds of control tokens may begin alike, and `re` would try each in turn."""
    if len(strings) < 2:
        return "".join(map(re.escape, strings))
    if shared := commonprefix(strings):  # noqa: RUF071  (these are not paths)
        return f"{re.escape(shared)}(?:{_branches([string.removeprefix(shared) for string in strings])})"
    groups = [list(group) for _, group in groupby(strings, key=lambda string: string[:1])]
    return "|".join(map(_branches, reversed(groups)))  # so the empty string comes last


def matches(pattern: re.Pattern[str], text: str, longest: int) -> Iterator[re.Match[str]]:
    """Like `finditer`, but a window at a time: a search keeps every other thread waiting until it returns."""
    position = 0
    while position < len(text):
        stop = position + _WINDOW_CHARACTERS
        for found in pattern.finditer(text, position, stop + longest):
            if found.start() >= stop:
                break
            position = found.end()
            yield found
        position = max(position, stop)


class Tokenizer(ABC):
    """A byte-level BPE. Thread-safe.

    Control tokens (turn markers, media placeholders) are the added tokens that are flagged special or spelt `<|...|>`.
    Other added tokens, and the reasoning tags however they are flagged, are part of ordinary text.
    """

    def __init__(self, checkpoint: Checkpoint, added: list[Config]) -> None:
        settings = checkpoint.json("special_tokens_map.json", optional=True)
        settings |= checkpoint.json("tokenizer_config.json", optional=True)
        spelt = {k: v.get("content") if isinstance(v, dict) else v for k, v in settings.items() if k.endswith("_token")}
        self.named_tokens = {name: text for name, text in spelt.items() if isinstance(text, str)}  # "eos_token", ...
        self.start_ids: list[int] = []  # what the checkpoint puts before a raw prompt
        self.added = {token["content"]: token["id"] for token in added}

        tagless = [token for token in added if token["content"] not in _REASONING_TAGS]
        self.special_ids = frozenset(token["id"] for token in tagless if token.get("special"))  # left out of answers
        controls = [t for t in tagless if t.get("special") or re.fullmatch(r"<\|.+\|>", t["content"])]
        self.controls: dict[str, int] = {token["content"]: token["id"] for token in controls}
        self._control = re.compile(any_of(self.controls))
        self._longest_control = max(map(len, self.controls), default=0)
        self._strips_left = {token["content"] for token in controls if token.get("lstrip")}
        self._strips_right = {token["content"] for token in controls if token.get("rstrip")}

        config = checkpoint.config
        sources = (checkpoint.json("generation_config.json", optional=True), config, config.get("text_config") or {})
        named = [source.get("eos_token_id") for source in sources]
        named.append(self.added.get(self.named_tokens.get("eos_token", "")))
        named += map(self.added.get, find_markup(checkpoint.family.name).stop_tokens)
        flat = (i for ids in named for i in (ids if isinstance(ids, list) else [ids]))
        self.stop_token_ids = frozenset(i for i in flat if isinstance(i, int) and i >= 0)

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """Control tokens count wherever they are spelt without a `BREAK`. Nothing is added at either end.

        Once there are more than `limit` tokens, the rest of the text may be left out.
        """
        token_ids: list[int] = []
        for piece in self._encode_pieces(text):
            token_ids += piece
            if limit is not None and len(token_ids) > limit:
                break
        return token_ids

    def _encode_pieces(self, text: str) -> Iterator[list[int]]:
        before = ""
        start = 0
        for found in chain(matches(self._control, text, self._longest_control), [None]):
            after = found[0] if found else ""
            plain = text[start : found.start() if found else None]
            if before in self._strips_right:
                plain = plain.lstrip()
            if after in self._strips_left:
                plain = plain.rstrip()
            if plain:
                yield from self._encode_plain(plain.replace(BREAK, ""))
            if found:
                yield [self.controls[after]]
                before = after
                start = found.end()

    def decode(self, token_ids: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """Empty for the rows that pad a model's vocabulary. A token may end inside a UTF-8 character."""
        return self.vocabulary.get(token_id, b"")

    @cached_property
    def vocabulary(self) -> dict[int, bytes]:
        return self._plain_vocabulary() | {token_id: text.encode() for text, token_id in self.added.items()}

    @abstractmethod
    def guidance(self, vocab_size: int) -> llguidance.LLTokenizer:
        """For token masks over `vocab_size` logits. It takes about a second, so keep the result."""

    @abstractmethod
    def _encode_plain(self, text: str) -> Iterator[list[int]]: ...

    @abstractmethod
    def _plain_vocabulary(self) -> dict[int, bytes]: ...


class _JsonTokenizer(Tokenizer):
    def __init__(self, checkpoint: Checkpoint) -> None:
        spec = checkpoint.json("tokenizer.json")
        decoder = spec.get("decoder") or {}
        if "ByteLevel" not in [step.get("type") for step in decoder.get("decoders", [decoder])]:
            raise SetupError(f"tokenizer.json of {checkpoint.name} is not a byte-level tokenizer.")
        added = spec.get("added_tokens") or []
        super().__init__(checkpoint, added)
        flagged = [token | {"special": token["content"] in self.controls} for token in added]
        try:
            changes = {"added_tokens": flagged, "truncation": None, "padding": None}
            self._inner = tokenizers.Tokenizer.from_str(json.dumps(spec | changes))
        except Exception as error:  # the library raises no narrower type
            raise SetupError(f"tokenizer.json of {checkpoint.name} cannot be read: {error}") from None
        self._inner.encode_special_tokens = True
        self.start_ids = self._inner.encode("").ids

    def guidance(self, vocab_size: int) -> llguidance.LLTokenizer:
        size = max(vocab_size, self._inner.get_vocab_size())
        return llguidance.LLTokenizer(self._inner.to_str(), n_vocab=size, eos_token=sorted(self.stop_token_ids) or None)

    def _encode_plain(self, text: str) -> Iterator[list[int]]:
        start = 0
        while start < len(text):
            earliest = start + _PIECE_CHARACTERS
            word_end = _WORD_END.search(text, earliest, earliest + _PIECE_CHARACTERS)
            stop = word_end.end() if word_end else earliest + _PIECE_CHARACTERS
            # Only the batch calls release the GIL.
            yield self._inner.encode_batch_fast([text[start:stop]], add_special_tokens=False)[0].ids
            start = stop

    def _plain_vocabulary(self) -> dict[int, bytes]:
        # A byte-level vocabulary spells printable bytes as themselves, and the rest, in order, from U+0100.
        unprintable = [*range(33), *range(127, 161), 173]
        table = {256 + place: byte for place, byte in enumerate(unprintable)}
        spellings = self._inner.get_vocab(with_added_tokens=False)
        return {token_id: text.translate(table).encode("latin-1", "replace") for text, token_id in spellings.items()}


class _KimiTokenizer(Tokenizer):
    def __init__(self, checkpoint: Checkpoint, path: Path) -> None:
        try:
            lines = (line.split() for line in path.read_bytes().splitlines() if line)
            self._ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
        except ValueError:
            raise SetupError(f"tiktoken.model of {checkpoint.name} is not a list of tokens and ranks.") from None
        named = checkpoint.json("tokenizer_config.json").get("added_tokens_decoder", {})
        added: list[dict[str, Any]] = [
            {"id": i} | named.get(str(i), {"content": f"<|reserved_token_{i}|>", "special": True})
            for i in range(len(self._ranks), len(self._ranks) + _KIMI_NUM_ADDED)
        ]
        super().__init__(checkpoint, added)
        ordinary = {text: token_id for text, token_id in self.added.items() if text not in self.controls}
        self._inner = tiktoken.Encoding(
            "kimi", pat_str=_KIMI_SPLIT, mergeable_ranks=self._ranks, special_tokens=ordinary
        )

    def guidance(self, vocab_size: int) -> llguidance.LLTokenizer:
        return llguidance.LLTokenizer.from_tiktoken(  # type: ignore[attr-defined]
            encoder=self._ranks,
            special_tokens=self.added,
            pattern=_KIMI_SPLIT,
            eos_token=sorted(self.stop_token_ids),
            n_vocab=max(vocab_size, len(self._ranks) + _KIMI_NUM_ADDED),
        )

    def _encode_plain(self, text: str) -> Iterator[list[int]]:
        # The publisher cuts long texts and long runs, whose matches would overflow the expression engine's stack.
        for offset in range(0, len(text), _KIMI_PIECE):
            piece = text[offset : offset + _KIMI_PIECE]
            runs = re.finditer(r"\s+|\S+", piece) if len(piece) > _KIMI_RUN else ()
            cuts = [cut for run in runs for cut in range(run.start() + _KIMI_RUN, run.end(), _KIMI_RUN)]
            for start, end in zip([0, *cuts], [*cuts, len(piece)], strict=True):
                yield self._inner.encode(piece[start:end], allowed_special="all")

    def _plain_vocabulary(self) -> dict[int, bytes]:
        return {rank: token for token, rank in self._ranks.items()}


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    # A tokenizer.json beside tiktoken.model is a conversion, with another split expression.
    if (path := checkpoint.find("tiktoken.model")) is not None:
        return _KimiTokenizer(checkpoint, path)
    return _JsonTokenizer(checkpoint)
