"""How stages prove themselves to each other. Every process of one deployment takes the same values."""

from dataclasses import dataclass, field
from typing import Annotated


@dataclass(frozen=True)
class LinkOptions:
    shared_key: Annotated[
        str | None, "A random secret of 16 characters or more that stages prove to each other. Needed off loopback."
    ] = field(default=None, repr=False)
    shared_key_file: Annotated[str | None, "A file that holds the shared key."] = None
    encrypt: Annotated[bool, "Encrypt the traffic between stages with CURVE, keyed from the shared key."] = False
