from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from processors.media.open_clips import OpenClips


def opener(opened, name, num_bytes=10):
    def open_reader():
        opened.append(name)
        return SimpleNamespace(num_bytes=num_bytes)

    return open_reader


def test_readers_in_use_are_kept_beyond_the_limits():
    clips, opened = OpenClips(max_idle=1, max_idle_bytes=10), []
    with ExitStack() as stack:
        for name in "abc":
            stack.enter_context(clips.reading(name, opener(opened, name)))
        for name in "abcabc":
            with clips.reading(name, opener(opened, name)):
                pass
    assert opened == list("abc")


@pytest.mark.parametrize("limits", [(2, 1000), (1000, 25)])
def test_the_longest_idle_goes_first(limits):
    clips, opened = OpenClips(*limits), []
    for name in "abacab":
        with clips.reading(name, opener(opened, name)):
            pass
    assert opened == list("abcb")
