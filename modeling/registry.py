"""The model families, by the architecture name in `config.json`. Classes are imported when asked for."""

from dataclasses import dataclass, field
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

    def decoder_class(self) -> Any:
        return resolve_name(self.decoder)

    def processor_class(self) -> Any:
        return resolve_name(self.processor)

    def tower_class(self, name: TowerName) -> Any:
        return resolve_name(self.towers[name])


FAMILIES = {
    "SmolVLMForConditionalGeneration": Family(
        "smolvlm",
        "llm_service.models.llama:SmolVlmDecoder",
        "processors.smolvlm:SmolVlmProcessor",
        {"vision": "encoder_service.towers.siglip:Siglip"},
    ),
    "MiMoV2ForCausalLM": Family(
        "mimo",
        "llm_service.models.mimo:MimoDecoder",
        "processors.mimo:MimoProcessor",
        {"vision": "encoder_service.towers.mimo_vit:MimoVit", "audio": "encoder_service.towers.mimo_audio:MimoAudio"},
    ),
    "KimiK25ForConditionalGeneration": Family(
        "kimi",
        "llm_service.models.kimi:KimiDecoder",
        "processors.kimi:KimiProcessor",
        {"vision": "encoder_service.towers.moonvit:MoonVit"},
    ),
}


def find_family(config: dict[str, Any]) -> Family:
    architecture = (config.get("architectures") or ["(none)"])[0]
    if architecture not in FAMILIES:
        raise SetupError(f"The architecture {architecture} is not supported. These are: {', '.join(FAMILIES)}.")
    return FAMILIES[architecture]
