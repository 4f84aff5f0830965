"""What the scheduler decides and every rank runs: integers and keys, no tensors."""

import msgspec

from protocol.generation import Span

LAST_SAMPLED = -1  # stands for a token that the step before is still sampling


class Chunk(msgspec.Struct, array_like=True):
    """Consecutive new tokens of one request."""

    seat: int
    start: int  # position of the first
    token_ids: list[int]
    samples: bool  # whether a token follows from the last
    num_scored: int = 0  # how many, counted from the first, predict a prompt token whose logprob is wanted


class PageWrite(msgspec.Struct, array_like=True):
    """New entries of a page table. The table after the last pool's has one entry, the recurrent slot."""

    pool: int
    seat: int
    first: int
    pages: list[int]


class StateCopy(msgspec.Struct, array_like=True):
    """From one recurrent slot to another."""

    source: int
    target: int


class Step(msgspec.Struct, array_like=True):
    chunks: list[Chunk] = []  # those of a single token first
    page_writes: list[PageWrite] = []
    spans: list[Span] = []  # `start` counts the step's tokens
    restores: list[StateCopy] = []  # before the step, in this order
    snapshots: list[StateCopy] = []  # after it
