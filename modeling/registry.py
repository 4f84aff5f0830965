"""The model families, by the architecture name in `config.json`. Classes are imported when asked for."""

from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import Any

from protocol.errors import SetupError
from protocol.units import TowerName


@dataclass(frozen=True)
class Family:
    name: str  # also selects the format of reasoning and tool calls
    decoder: str
    processor: str
    towers: dict[TowerName, str] = field(default_factory=dict)
    dialects: str | None = None  # a module that translates other people's layouts into the publisher's

    def decoder_class(self) -> Any:
        return resolve_name(self.decoder)

    def processor_class(self) -> Any:
        return resolve_name(self.processor)

    def tower_class(self, name: TowerName) -> Any:
        return resolve_name(self.towers[name])


_TEXT_ONLY = "processors.base:Processor"
_LIGHTNING = "llm_service.models.minimax_text:MiniMaxTextDecoder"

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
    ),
    "KimiK25ForConditionalGeneration": Family(
        "kimi",
        "llm_service.models.kimi:KimiDecoder",
        "processors.families.kimi:KimiProcessor",
        {"vision": "encoder_service.towers.moonvit:MoonVit"},
        "modeling.loading.kimi_dialects",
    ),
    "Qwen2_5_VLForConditionalGeneration": Family(
        "qwen2_5_vl",
        "llm_service.models.qwen_vl:Qwen25VlDecoder",
        "processors.families.qwen:Qwen25VlProcessor",
        {"vision": "encoder_service.towers.qwen_vit:Qwen25Vit"},
        "modeling.loading.qwen_dialects",
    ),
    "Qwen3VLForConditionalGeneration": Family(
        "qwen3_vl",
        "llm_service.models.qwen_vl:Qwen3VlDecoder",
        "processors.families.qwen:Qwen3VlProcessor",
        {"vision": "encoder_service.towers.qwen_vit:Qwen3Vit"},
        "modeling.loading.qwen_dialects",
    ),
    "Qwen3_5ForConditionalGeneration": Family(
        "qwen3_5",
        "llm_service.models.qwen3_5:Qwen35Decoder",
        "processors.families.qwen:Qwen3VlProcessor",
        {"vision": "encoder_service.towers.qwen_vit:Qwen3Vit"},
        "modeling.loading.qwen_dialects",
    ),
    "MiMoV2FlashForCausalLM": Family("mimo", "llm_service.models.mimo:MimoDecoder", _TEXT_ONLY),
    "MiniMaxM2ForCausalLM": Family("minimax_m2", "llm_service.models.minimax_m2:MiniMaxM2Decoder", _TEXT_ONLY),
    "MiniMaxText01ForCausalLM": Family("minimax_text", _LIGHTNING, _TEXT_ONLY),
    "MiniMaxM1ForCausalLM": Family("minimax_m1", _LIGHTNING, _TEXT_ONLY),
}
FAMILIES["Qwen3VLMoeForConditionalGeneration"] = FAMILIES["Qwen3VLForConditionalGeneration"]
FAMILIES["Qwen3_5MoeForConditionalGeneration"] = FAMILIES["Qwen3_5ForConditionalGeneration"]
# transformers' own names for the same models
FAMILIES["Kimi_K25ForConditionalGeneration"] = FAMILIES["KimiK25ForConditionalGeneration"]
FAMILIES["MiniMaxForCausalLM"] = FAMILIES["MiniMaxText01ForCausalLM"]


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
