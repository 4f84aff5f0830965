"""A cursor over a model's text while it is being written.

Parsers are generators that read from it with `yield from`, and so sleep until there is enough text to decide.
"""

import re
from collections.abc import Callable, Collection, Generator
from functools import lru_cache
from typing import TypeVar

from processors.text.tokenizer import BREAK, any_of

T = TypeVar("T")
Waiting = Generator[None, None, T]

STOP = "\ud802"  # for `peek`: the model has ended its output by itself
_MAX_LABEL = 300  # characters in the name of a function or parameter


def unfinished(text: str, strings: Collection[str]) -> int:
    """Where the end of `text` starts to spell one of `strings`; its length if nowhere."""
    starts = range(max(0, len(text) - max(map(len, strings)) + 1), len(text))
    return next((i for i in starts if any(string.startswith(text[i:]) for string in strings)), len(text))


class Cursor:
    """A tag in `marked` has its own token and counts only as that token, which is spelt with a `BREAK` in front."""

    def __init__(self, marked: Collection[str] = ()) -> None:
        self._marked = marked
        self.text = ""  # written, and not yet taken
        self.taken: list[str] = []  # since its reader last cleared it
        self.is_final = False
        self.is_cut = False  # a limit ended the output

    def spelt(self, tag: str) -> str:
        return BREAK + tag if tag in self._marked else tag

    def take(self, count: int) -> str:
        piece = self.text[:count]
        self.text = self.text[count:]
        self.taken.append(piece)
        return piece

    def take_tag(self, tag: str) -> str:
        """The tag that is known to come next, with the whitespace before it."""
        spelt = self.spelt(tag)
        return self.take(self.text.index(spelt) + len(spelt))

    def wait_for(self, count: int) -> Waiting[None]:
        while len(self.text) < count and not self.is_final:
            yield

    def peek(self, *tags: str, after: str = "") -> Waiting[str]:
        """The one of `tags` that comes next but for whitespace, or nothing. `after` is a tag to look past first."""
        while True:
            text = self.text.lstrip()[len(self.spelt(after)) :].lstrip()
            for tag in tags:
                if text.startswith(self.spelt(tag)):
                    return tag
            if self.is_final:
                return STOP if STOP in tags and not text and not self.is_cut else ""
            if not any(self.spelt(tag).startswith(text) for tag in tags):
                return ""
            yield

    def skip(self, *tags: str) -> Waiting[str]:
        """Like `peek`, and takes the tag."""
        if tag := (yield from self.peek(*tags)):
            self.take_tag(tag)
        return tag

    def skip_newlines(self) -> Waiting[None]:
        while True:
            self.take(len(self.text) - len(self.text.lstrip("\n")))
            if self.text or self.is_final:
                return
            yield

    def find(self, *tags: str, limit: int | None = None) -> Waiting[tuple[int, str]]:
        """The place of the first of `tags`, and which it is. No tag if none ends within `limit` characters."""
        pattern = _pattern(tuple(map(self.spelt, tags)))
        longest = 1 + max(map(len, tags))
        start = 0
        while True:
            if found := pattern.search(self.text, start, limit or len(self.text)):
                return found.start(), found[0].removeprefix(BREAK)
            if self.is_final or (limit and len(self.text) >= limit):
                return len(self.text), ""
            start = max(0, len(self.text) - longest)
            yield

    def label(self, *ends: str) -> Waiting[str]:
        """Takes a name up to one of `ends`, which is left. Nothing, if what comes is not a name."""
        place, end = yield from self.find(*ends, limit=_MAX_LABEL)
        if not end or not re.fullmatch(rf"\s*[^<>\s{BREAK}][^<>\n{BREAK}]*\s*", self.text[:place]):
            return ""
        return self.take(place).strip()

    def pass_until(self, tags: Collection[str], write: Callable[[str], None], *, trims: bool = False) -> Waiting[str]:
        """Writes the text before the first of `tags`, and returns that tag, which is left; nothing at the end.

        With `trims`, whitespace before the tag is left with it.
        """
        spelt = tuple(map(self.spelt, tags))
        pattern = _pattern(spelt)
        beginning = _pattern(tuple({tag[0] for tag in spelt}))
        while True:
            text = self.text
            found = pattern.search(text)
            if found:
                text = text[: found.start()]
            elif not self.is_final and beginning.search(text):
                text = text[: unfinished(text, spelt)]
            if trims and spelt and (found or not self.is_final):
                text = text.rstrip()
            if text:
                write(self.take(len(text)).replace(BREAK, ""))
            if found or self.is_final:
                return found[0].removeprefix(BREAK) if found else ""
            yield


@lru_cache(256)
def _pattern(tags: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(any_of(tags))
