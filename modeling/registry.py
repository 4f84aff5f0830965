"""The model families, by the architecture name in `config.json`. Classes are imported when asked for."""

from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import Any, Literal

from protocol.errors import SetupError
from protocol.units import TowerName


@dataclass(frozen=True)
class Markup:
    """How a family chats. The defaults suit a model that knows nothing of tools or reasoning."""

    calls: str = "llm_service.chat.formats:JsonLines"  # how it writes a tool call
    history: str = "processors.text.dialects:plain"  # fits earlier calls and results to its template
    needs_template: bool = True  # those two hold only if the template writes tools
    # "prompted": if the template opens <think>. "own": else it opens that itself. "sometimes": some checkpoints do.
    reasoning: Literal["never", "prompted", "own", "sometimes"] = "never"
    stop_tokens: tuple[str, ...] = ()  # end a turn, whether or not the configs name them

    def call_format(self) -> Any:
        return resolve_name(self.calls)()

    def history_rules(self) -> Any:
        return resolve_name(self.history)


@dataclass(frozen=True)
class Family:
    name: str
    decoder: str
    processor: str
    towers: dict[TowerName, str] = field(default_factory=dict)
    dialects: str | None = None  # a module that translates other people's layouts into the publisher's
    markup: Markup = Markup()
    has_fp8_tower: bool = False  # whether its vision tower takes --vision-fp8

    def decoder_class(self) -> Any:
        return resolve_name(self.decoder)

    def processor_class(self) -> Any:
        return resolve_name(self.processor)

    def tower_class(self, name: TowerName) -> Any:
        return resolve_name(self.towers[name])


_TEXT_ONLY = "processors.base:Processor"
_LIGHTNING = "llm_service.models.minimax_text:MiniMaxTextDecoder"

_CALLS = "llm_service.chat.formats:"
_TAGGED_CALLS = "llm_service.chat.tagged:"
_HISTORY = "processors.text.dialects:"
_QWEN_STOPS = ("<|im_end|>", "<|endoftext|>")
_MIMO = Markup(_TAGGED_CALLS + "Mimo", _HISTORY + "decode_arguments", reasoning="own")
_KIMI = Markup(_CALLS + "Kimi", _HISTORY + "kimi", reasoning="own", stop_tokens=("<|im_end|>",))
_MINIMAX_M2 = Markup(_TAGGED_CALLS + "MinimaxM2", _HISTORY + "decode_arguments", reasoning="own")
_MINIMAX_TEXT = Markup(_CALLS + "MinimaxText", _HISTORY + "minimax_text")
_MINIMAX_M1 = Markup(_CALLS + "JsonLines", _HISTORY + "minimax_m1", reasoning="own")
_QWEN2_5 = Markup(
    _CALLS + "Hermes", _HISTORY + "hermes", needs_template=False, reasoning="sometimes", stop_tokens=_QWEN_STOPS
)
_QWEN3 = Markup(_CALLS + "Hermes", _HISTORY + "decode_arguments", reasoning="prompted", stop_tokens=_QWEN_STOPS)
_QWEN3_5 = replace(_QWEN3, calls=_TAGGED_CALLS + "Qwen")

FAMILIES = {
    "SmolVLMForConditionalGeneration": Family(
        "smolvlm",
        "llm_service.models.llama:SmolVlmDecoder",
        "processors.families.smolvlm:SmolVlmProcessor",
        {"vision": "encoder_service.towers.siglip:Siglip"},
    ),
    "MiMoV2ForCausalLM": Family(
        "mimo",
        "llm_service.models.mimo:MimoDecoder",
        "processors.families.mimo:MimoProcessor",
        {"vision": "encoder_service.towers.mimo_vit:MimoVit", "audio": "encoder_service.towers.mimo_audio:MimoAudio"},
        markup=_MIMO,
        has_fp8_tower=True,
    ),
    "KimiK25ForConditionalGeneration": Family(
        "kimi",
        "llm_service.models.kimi:KimiDecoder",
        "processors.families.kimi:KimiProcessor",
        {"vision": "encoder_service.towers.moonvit:MoonVit"},
        "modeling.loading.kimi_dialects",
        markup=_KIMI,
    ),
    "Qwen2_5_VLForConditionalGeneration": Family(
        "qwen2_5_vl",
        "llm_service.models.qwen_vl:Qwen25VlDecoder",
        "processors.families.qwen:Qwen25VlProcessor",
        {"vision": "encoder_service.towers.qwen_vit:Qwen25Vit"},
        "modeling.loading.qwen_dialects",
        markup=_QWEN2_5,
    ),
    "Qwen3VLForConditionalGeneration": Family(
        "qwen3_vl",
        "llm_service.models.qwen_vl:Qwen3VlDecoder",
        "processors.families.qwen:Qwen3VlProcessor",
        {"vision": "encoder_service.towers.qwen_vit:Qwen3Vit"},
        "modeling.loading.qwen_dialects",
        markup=_QWEN3,
    ),
    "Qwen3_5ForConditionalGeneration": Family(
        "qwen3_5",
        "llm_service.models.qwen3_5:Qwen35Decoder",
        "processors.families.qwen:Qwen3VlProcessor",
        {"vision": "encoder_service.towers.qwen_vit:Qwen3Vit"},
        "modeling.loading.qwen_dialects",
        markup=_QWEN3_5,
    ),
    "Qwen3_5ForCausalLM": Family(
        "qwen3_5",
        "llm_service.models.qwen3_5:Qwen35Decoder",
        _TEXT_ONLY,
        dialects="modeling.loading.qwen_dialects",
        markup=_QWEN3_5,
    ),
    "MiMoV2FlashForCausalLM": Family("mimo", "llm_service.models.mimo:MimoDecoder", _TEXT_ONLY, markup=_MIMO),
    "MiniMaxM2ForCausalLM": Family(
        "minimax_m2", "llm_service.models.minimax_m2:MiniMaxM2Decoder", _TEXT_ONLY, markup=_MINIMAX_M2
    ),
    "MiniMaxText01ForCausalLM": Family("minimax_text", _LIGHTNING, _TEXT_ONLY, markup=_MINIMAX_TEXT),
    "MiniMaxM1ForCausalLM": Family("minimax_m1", _LIGHTNING, _TEXT_ONLY, markup=_MINIMAX_M1),
}
FAMILIES["Qwen3VLMoeForConditionalGeneration"] = FAMILIES["Qwen3VLForConditionalGeneration"]
FAMILIES["Qwen3_5MoeForConditionalGeneration"] = FAMILIES["Qwen3_5ForConditionalGeneration"]
FAMILIES["Qwen3_5MoeForCausalLM"] = FAMILIES["Qwen3_5ForCausalLM"]
# transformers' own names for the same models
FAMILIES["Kimi_K25ForConditionalGeneration"] = FAMILIES["KimiK25ForConditionalGeneration"]
FAMILIES["MiniMaxForCausalLM"] = FAMILIES["MiniMaxText01ForCausalLM"]


def find_markup(family_name: str) -> Markup:
    return next((family.markup for family in FAMILIES.values() if family.name == family_name), Markup())


def find_dialects(config: dict[str, Any]) -> Any:
    family = FAMILIES.get(_architecture(config))
    return resolve_name(family.dialects) if family and family.dialects else None


def _architecture(config: dict[str, Any]) -> str:
    return str((config.get("architectures") or ["(none)"])[0])


def find_family(config: dict[str, Any]) -> Family:
    architecture = _architecture(config)
    if architecture not in FAMILIES:
        raise SetupError(f"The architecture {architecture} is not supported. These are: {', '.join(FAMILIES)}.")
    # One name may cover models with and without towers: MiMo-V2.5-Pro has V2.5's.
    family = FAMILIES[architecture]
    return replace(family, towers={name: path for name, path in family.towers.items() if config.get(f"{name}_config")})
