"""Numbered pages with reference counts. A page that nobody holds keeps its contents until it is needed again."""

from collections import OrderedDict


class Pool:
    """Page 0 is never handed out: padding writes there."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # first to be reused first
        self._num_touched = 0  # pages above this have never been used
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_held(self) -> int:
        return len(self._holders)

    @property
    def num_free(self) -> int:
        return self.size - len(self._holders)

    def take(self) -> int:
        """An empty page if there is one, else the cached page that has been idle longest."""
        page = next(iter(self._idle), 0)
        if self._num_touched < self.size and (not page or page in self._hash_of):
            page = self._num_touched = self._num_touched + 1
        elif page in self._hash_of:
            del self._page_of[self._hash_of.pop(page)]
        assert page, "the pool is full"
        self._idle.pop(page, None)
        self._holders[page] = 1
        return page

    def hold(self, page: int) -> int:
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def release(self, page: int, *, valuable: bool = True) -> None:
        self._holders[page] -= 1
        if self._holders[page] == 0:
            del self._holders[page]
            self._idle[page] = None
            if not valuable or page not in self._hash_of:
                self._idle.move_to_end(page, last=False)

    def publish(self, page: int, digest: bytes) -> None:
        if digest not in self._page_of:
            self._page_of[digest] = page
            self._hash_of[page] = digest

    def find(self, digest: bytes) -> int:
        """0 if it is not cached."""
        return self._page_of.get(digest, 0)

    def is_idle(self, page: int) -> bool:
        return page in self._idle
