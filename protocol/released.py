"""Import paths of earlier releases: one table of what has moved, and the import hook that serves it.

The project's own code uses the new paths only.
"""

import importlib
import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

# "module" moves a whole module. "module:name" moves one name out of a module that is still there, by its present path.
MOVED = {
    "encoder_service.server.metrics:serve_http": "protocol.probes:serve_http",
    "encoder_service.server.session:HeldSource": "protocol.sources:HeldSource",
    "encoder_service.server:Server": "encoder_service.server.worker:Server",
    "encoder_service.server:serve": "encoder_service.server.worker:serve",
    "encoder_service.server_metrics": "encoder_service.server.metrics",
    "encoder_service.server_options": "encoder_service.server.options",
    "encoder_service.server_progress": "encoder_service.server.progress",
    "encoder_service.server_session": "encoder_service.server.session",
    "epd.commands:TITLES": "epd.settings:TITLES",
    "llm_service.admission": "llm_service.front.admission",
    "llm_service.api.answers": "llm_service.chat.answers",
    "llm_service.api.calls": "llm_service.chat.calls",
    "llm_service.api.choices": "llm_service.chat.choices",
    "llm_service.api.grammar_trial": "llm_service.chat.grammar_trial",
    "llm_service.api.lark": "llm_service.chat.lark",
    "llm_service.api.parameters": "llm_service.chat.parameters",
    "llm_service.api.prompts": "llm_service.chat.prompts",
    "llm_service.api.sampling": "llm_service.chat.sampling",
    "llm_service.api.schema:AudioPart": "llm_service.chat.conversation:AudioPart",
    "llm_service.api.schema:Body": "llm_service.chat.request:Request",
    "llm_service.api.schema:ChatBody": "llm_service.chat.request:ChatRequest",
    "llm_service.api.schema:ChatMessage": "llm_service.chat.conversation:ChatMessage",
    "llm_service.api.schema:CompletionBody": "llm_service.chat.request:CompletionRequest",
    "llm_service.api.schema:Function": "llm_service.chat.conversation:Function",
    "llm_service.api.schema:ImagePart": "llm_service.chat.conversation:ImagePart",
    "llm_service.api.schema:Invocation": "llm_service.chat.conversation:Invocation",
    "llm_service.api.schema:JsonObject": "llm_service.chat.shapes:JsonObject",
    "llm_service.api.schema:JsonSchema": "llm_service.chat.shapes:JsonSchema",
    "llm_service.api.schema:Link": "llm_service.chat.conversation:Link",
    "llm_service.api.schema:MAX_CHOICES": "llm_service.chat.request:MAX_CHOICES",
    "llm_service.api.schema:Name": "llm_service.chat.conversation:Name",
    "llm_service.api.schema:NamedChoice": "llm_service.chat.conversation:NamedChoice",
    "llm_service.api.schema:NamedSchema": "llm_service.chat.shapes:NamedSchema",
    "llm_service.api.schema:PlainText": "llm_service.chat.shapes:PlainText",
    "llm_service.api.schema:ProcessorKwargs": "llm_service.chat.conversation:ProcessorKwargs",
    "llm_service.api.schema:Recording": "llm_service.chat.conversation:Recording",
    "llm_service.api.schema:RecordingPart": "llm_service.chat.conversation:RecordingPart",
    "llm_service.api.schema:StreamOptions": "llm_service.chat.request:StreamOptions",
    "llm_service.api.schema:TextPart": "llm_service.chat.conversation:TextPart",
    "llm_service.api.schema:Tool": "llm_service.chat.conversation:Tool",
    "llm_service.api.schema:ToolCall": "llm_service.chat.conversation:ToolCall",
    "llm_service.api.schema:VideoPart": "llm_service.chat.conversation:VideoPart",
    "llm_service.api.splitter": "llm_service.chat.splitter",
    "llm_service.chat.choices:Generation": "llm_service.chat.generation:Generation",
    "llm_service.chat.splitter:unfinished": "llm_service.chat.cursor:unfinished",
    "llm_service.encoders": "llm_service.front.encoders",
    "llm_service.encoders.balance": "llm_service.front.encoders.balance",
    "llm_service.encoders.local": "llm_service.front.encoders.local",
    "llm_service.encoders.options": "llm_service.front.encoders.options",
    "llm_service.encoders.pool": "llm_service.front.encoders.pool",
    "llm_service.encoders.remote": "llm_service.front.encoders.remote",
    "llm_service.encoders.spread": "llm_service.front.encoders.spread",
    "llm_service.encoders.trial": "llm_service.front.encoders.trial",
    "llm_service.engine.batches": "llm_service.engine.running.batches",
    "llm_service.engine.cache": "llm_service.engine.scheduling.cache",
    "llm_service.engine.executor": "llm_service.engine.running.executor",
    "llm_service.engine.grammar": "llm_service.engine.running.grammar",
    "llm_service.engine.graphs": "llm_service.engine.running.graphs",
    "llm_service.engine.handover": "llm_service.engine.scheduling.handover",
    "llm_service.engine.memory": "llm_service.engine.running.memory",
    "llm_service.engine.pages": "llm_service.engine.running.pages",
    "llm_service.engine.plan": "llm_service.engine.scheduling.plan",
    "llm_service.engine.pool": "llm_service.engine.scheduling.pool",
    "llm_service.engine.request": "llm_service.engine.scheduling.request",
    "llm_service.engine.runner": "llm_service.engine.running.runner",
    "llm_service.engine.sampler": "llm_service.engine.running.sampler",
    "llm_service.engine.scheduler": "llm_service.engine.scheduling.scheduler",
    "llm_service.engine.speculation": "llm_service.engine.running.speculation",
    "llm_service.engine.step": "llm_service.engine.scheduling.step",
    "llm_service.engine.transfer": "llm_service.engine.running.transfer",
    "llm_service.engine.units": "llm_service.engine.scheduling.units",
    "llm_service.metrics": "llm_service.front.metrics",
    "llm_service.models.attention": "llm_service.models.layers.attention",
    "llm_service.models.draft": "llm_service.models.drafts.base",
    "llm_service.models.eagle3": "llm_service.models.drafts.eagle3",
    "llm_service.models.feed_forward": "llm_service.models.layers.feed_forward",
    "llm_service.models.kv_scales": "llm_service.models.layers.kv_scales",
    "llm_service.models.layers.state:Batch": "llm_service.models.layers.batch:Batch",
    "llm_service.models.mimo_qkv": "llm_service.models.layers.mimo_qkv",
    "llm_service.models.mtp": "llm_service.models.drafts.mtp",
    "llm_service.models.split_norm": "llm_service.models.layers.split_norm",
    "llm_service.models.state": "llm_service.models.layers.state",
    "llm_service.prefill.options:PrefillOptions": "llm_service.front.prefill.options:PrefillOptions",
    "llm_service.prefill.pool": "llm_service.front.prefill.pool",
    "llm_service.prefill.remote": "llm_service.front.prefill.remote",
    "llm_service.service": "llm_service.front.service",
    "llm_service.tally": "llm_service.front.tally",
    "llm_service.watchdog": "llm_service.front.watchdog",
    "modeling.checkpoint": "modeling.loading.checkpoint",
    "modeling.kernels.activation_triton": "modeling.kernels.triton.activation",
    "modeling.kernels.cpu:install": "modeling.kernels.cpu.compiled:install",
    "modeling.kernels.cpu_loops": "modeling.kernels.cpu.loops",
    "modeling.kernels.experts_triton": "modeling.kernels.triton.experts",
    "modeling.kernels.lightning_triton": "modeling.kernels.triton.lightning",
    "modeling.kernels.matmul_triton": "modeling.kernels.triton.matmul",
    "modeling.kernels.norm_triton": "modeling.kernels.triton.norm",
    "modeling.kernels.paged_attention_triton": "modeling.kernels.triton.paged_attention",
    "modeling.kernels.paged_store_triton": "modeling.kernels.triton.paged_store",
    "modeling.kernels.paged_triton": "modeling.kernels.triton.paged",
    "modeling.kernels.patchify_triton": "modeling.kernels.triton.patchify",
    "modeling.kernels.routing_triton": "modeling.kernels.triton.routing",
    "modeling.kernels.split_norm_triton": "modeling.kernels.triton.split_norm",
    "modeling.kernels.tower_attention_triton": "modeling.kernels.triton.tower_attention",
    "modeling.kernels.tower_linear_triton": "modeling.kernels.triton.tower_linear",
    "modeling.kernels.tower_rotary_triton": "modeling.kernels.triton.tower_rotary",
    "modeling.kimi_dialects": "modeling.loading.kimi_dialects",
    "modeling.outline": "modeling.loading.outline",
    "modeling.quantised": "modeling.loading.quantised",
    "modeling.weights": "modeling.loading.weights",
    "processors.audio": "processors.media.audio",
    "processors.clip": "processors.media.clip",
    "processors.colour": "processors.media.colour",
    "processors.container": "processors.media.container",
    "processors.dialects": "processors.text.dialects",
    "processors.endings": "processors.media.endings",
    "processors.fetch": "processors.media.fetch",
    "processors.image": "processors.media.image",
    "processors.kimi": "processors.families.kimi",
    "processors.mimo": "processors.families.mimo",
    "processors.prompt": "processors.text.prompt",
    "processors.recipes": "processors.media.recipes",
    "processors.smolvlm": "processors.families.smolvlm",
    "processors.template": "processors.text.template",
    "processors.tokenizer": "processors.text.tokenizer",
    "processors.typescript": "processors.text.typescript",
    "processors.video": "processors.media.video",
}

_MODULES_THAT_LOST_NAMES = {path.partition(":")[0] for path in MOVED if ":" in path}


class _MovedModuleLoader(Loader):
    """Makes the old path a second name of the same module."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


class _MovedNamesLoader(SourceFileLoader):
    """Loads a module as usual, and has it look up the names that it lost."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_find_moved_name, module.__name__)
        super().exec_module(module)


def _find_moved_name(module: str, name: str) -> Any:
    if f"{module}:{name}" not in MOVED:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return resolve_name(MOVED[f"{module}:{name}"])


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in MOVED:
            return ModuleSpec(name, _MovedModuleLoader())
        if name not in _MODULES_THAT_LOST_NAMES:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.origin is not None:
            spec.loader = _MovedNamesLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder())
