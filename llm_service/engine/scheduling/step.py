"""What the scheduler decides and every rank runs: integers and keys, no tensors."""

import msgspec

from protocol.generation import Span

LAST_SAMPLED = -1  # stands for a token that is only on the device: one being sampled, or a draft token


class Chunk(msgspec.Struct, array_like=True):
    """Consecutive new tokens of one request."""

    seat: int  # the request's slot
    start: int  # position of the first
    token_ids: list[int]
    samples: bool  # whether a token follows from the last
    num_scored: int = 0  # how many, counted from the first, predict a prompt token whose logprob is wanted
    lane: int = 0  # whose cache holds it, under data-parallel attention
    num_guesses: int = 0  # the last tokens are draft tokens, and are checked against what is sampled before each
    following: list[int] = []  # for a draft model: the known tokens just after these
    num_redone: int = 0  # and how many of its rows just before these were computed from draft tokens
    # Draft tokens of the step before that were still unverified. The device moves `start` on by those it accepted.
    max_shift: int = 0
    rotary_offsets: bytes = b""  # under M-RoPE, int32 [redone rows + tokens, axes]: rotary less cache position

    @property
    def is_long(self) -> bool:
        """Otherwise it is one token and its draft tokens, which the decode kernels serve."""
        return len(self.token_ids) - self.num_guesses > 1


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
    lane: int = 0


class PageCopy(msgspec.Struct, array_like=True):
    """Pages that come from another engine, or go to one."""

    pool: int
    pages: list[int]
    lane: int


class Step(msgspec.Struct, array_like=True):
    chunks: list[Chunk] = []  # by lane, and there the long ones last
    page_writes: list[PageWrite] = []
    spans: list[Span] = []  # `start` counts the step's tokens
    imports: list[PageCopy] = []  # first of all
    restores: list[StateCopy] = []  # then these, in this order
    snapshots: list[StateCopy] = []  # after the forward pass
    exports: list[PageCopy] = []  # last of all
    census: bool = False  # whether to add up the experts' token counts
    admits: bool = False  # whether a request got its slot in this step

    def __bool__(self) -> bool:
        return any(msgspec.structs.astuple(self))
