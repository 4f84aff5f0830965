"""How many ranks serve one model, and what each kind of layer is cut by."""

from dataclasses import dataclass, field
from typing import Annotated

from protocol.errors import SetupError


@dataclass(frozen=True)
class ParallelLayout:
    tp: Annotated[int, "Tensor-parallel ranks."] = 1
    pp: Annotated[int, "Pipeline stages, each of --tp ranks."] = 1
    ep: Annotated[int, "Sets into which the --tp ranks split the experts. At --tp, each rank owns whole experts."] = 1
    dp_attention: Annotated[bool, "Give each of the --tp ranks its own requests and cache, in place of its heads."] = (
        False
    )
    disable_custom_all_reduce: Annotated[bool, "Sum small tensors through NCCL too, not through symmetric memory."] = (
        field(default=False, kw_only=True)
    )

    @property
    def num_ranks(self) -> int:
        return self.tp * self.pp

    @property
    def num_lanes(self) -> int:
        """Separate caches."""
        return self.tp if self.dp_attention else 1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) in (int, float) and value <= 0:
                raise SetupError(f"--{name.replace('_', '-')} must be above 0, not {value}.")
        if self.tp % self.ep:
            raise SetupError(f"--ep {self.ep} must divide --tp {self.tp}: it cuts the same ranks another way.")
