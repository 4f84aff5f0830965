"""How many ranks serve one model, what each kind of layer is cut by, and how tokens reach their experts."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

import msgspec

from protocol.errors import SetupError

_Steps = Annotated[int, msgspec.Meta(ge=1)]


class EplbConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What `--eplb-config` holds."""

    step_interval: _Steps = 3000  # between rebalancings
    window_size: _Steps = 1000  # the steps before each whose tokens are counted
    num_redundant_experts: Annotated[int, msgspec.Meta(ge=0)] = 0  # spare slots in each layer, over all sets
    log_balancedness: bool = False


@dataclass(frozen=True)
class ParallelLayout:
    tp: Annotated[int, "Tensor-parallel ranks."] = 1
    pp: Annotated[int, "Pipeline stages, each of --tp ranks."] = 1
    ep: Annotated[int, "Sets into which the --tp ranks split the experts. At --tp, each rank owns whole experts."] = 1
    dp_attention: Annotated[bool, "Give each of the --tp ranks its own requests and cache, in place of its heads."] = (
        False
    )
    # Keywords only, so that a subclass's fields keep their places.
    disable_custom_all_reduce: Annotated[bool, "Sum small tensors through NCCL too, not through symmetric memory."] = (
        field(default=False, kw_only=True)
    )
    all2all_backend: Annotated[
        Literal["allgather_reducescatter", "all_to_all"],
        "With --dp-attention: whether a token goes to every rank, or only to those that hold its experts.",
    ] = field(default="allgather_reducescatter", kw_only=True)
    enable_eplb: Annotated[bool, "With --ep: move and copy experts while serving, to even out the ranks' loads."] = (
        field(default=False, kw_only=True)
    )
    eplb_config: Annotated[
        str | None, "JSON, with any of step_interval, window_size, num_redundant_experts and log_balancedness."
    ] = field(default=None, kw_only=True)
    enable_dbo: Annotated[
        bool, "With --dp-attention: run a large step as two halves, so that one computes while the other exchanges."
    ] = field(default=False, kw_only=True)
    dbo_decode_token_threshold: Annotated[int, "Mean tokens a rank from which a decode step is halved."] = field(
        default=128, kw_only=True
    )
    dbo_prefill_token_threshold: Annotated[int, "Mean tokens a rank from which a step with a prefill is halved."] = (
        field(default=512, kw_only=True)
    )

    _may_be_zero = frozenset[str]()  # of a subclass's numbers, which it checks itself

    @property
    def num_ranks(self) -> int:
        return self.tp * self.pp

    @property
    def num_lanes(self) -> int:
        """Separate caches: one for each data-parallel rank."""
        return self.tp if self.dp_attention else 1

    @property
    def is_all_to_all(self) -> bool:
        return self.all2all_backend == "all_to_all"

    @property
    def eplb(self) -> EplbConfig | None:
        if not self.enable_eplb:
            return None
        try:
            return msgspec.json.decode((self.eplb_config or "{}").encode(errors="replace"), type=EplbConfig)
        except msgspec.DecodeError as error:
            keys = ", ".join(EplbConfig.__struct_fields__)
            raise SetupError(f"--eplb-config must be a JSON object with any of {keys}. {error}.") from None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) in (int, float) and not value > 0 and name not in self._may_be_zero:
                raise SetupError(f"--{name.replace('_', '-')} must be above 0, not {value}.")
        if self.tp % self.ep:
            raise SetupError(f"--ep {self.ep} must divide --tp {self.tp}: it cuts the same ranks another way.")
        if self.is_all_to_all and (self.ep == 1 or not self.dp_attention):
            raise SetupError(
                "--all2all-backend all_to_all needs --dp-attention and an --ep above 1: "
                "otherwise every rank has, or needs, every token."
            )
        if self.enable_dbo and self.num_lanes == 1:
            raise SetupError("--enable-dbo needs --dp-attention and a --tp above 1, whose exchanges it overlaps.")
        if self.eplb_config and not self.enable_eplb:
            raise SetupError("--eplb-config needs --enable-eplb.")
        if eplb := self.eplb:
            if self.ep == 1:
                raise SetupError("--enable-eplb needs an --ep above 1: otherwise every rank has a part of each expert.")
            if eplb.num_redundant_experts % self.ep:
                raise SetupError(
                    f"num_redundant_experts must be a multiple of --ep {self.ep}, not {eplb.num_redundant_experts}."
                )
