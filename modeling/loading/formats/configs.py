"""Reads `quantization_config` strictly. A key or a value that is not listed here is refused by name.

Keys about activations pass, since activations are left unquantised, which loses nothing. So do lists of the layers that
are quantised, since the tensors tell that.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from modeling.loading.checkpoint import Checkpoint, Config
from modeling.loading.formats.base import Packing
from modeling.loading.formats.fp4 import Mxfp4, Nvfp4
from modeling.loading.formats.fp8 import BlockFp8, RowFp8
from modeling.loading.formats.int4 import Awq, Gptq, PackQuantized
from modeling.loading.formats.nf4 import Nf4
from protocol.errors import SetupError

_SUPPORTED = "Block FP8, FP8 by row or tensor, INT4 (AWQ, GPTQ, compressed-tensors), NVFP4, MXFP4 and NF4 are."
_MODELSLIM_FILE = "quant_model_description.json"
_DEFAULT_GROUP = 128  # stands in for one group a row, which each matrix's scales then reveal

_LAYER_LISTS = "ignore ignored_layers exclude exclude_modules modules_to_not_convert modules_to_convert"
_GPTQ_CALIBRATION = (  # transformers saves these for AWQ too
    "act_group_aware autoround_version awq_gemm_checkpoint backend batch_size block_name_to_quantize "
    "cache_block_outputs damp_auto_increment damp_percent dataset do_fuse exllama_config fuse_max_seq_len hyb_act "
    "lm_head max_input_length meta model_file_base_name model_name_or_path model_seqlen modules_in_block_to_quantize "
    "module_name_preceding_first_block modules_to_fuse mse nsamples pad_token_id provider seqlen static_groups "
    "tokenizer true_sequential use_cuda_fp16 use_exllama disable_exllama iters"
)


@dataclass(frozen=True)
class Section:
    """One JSON object of the config, with its path for messages."""

    values: Config
    path: str
    method: str

    def refuse(self, reason: str) -> NoReturn:
        raise SetupError(f"This checkpoint's quantisation ({self.method}) is not supported: {reason}. {_SUPPORTED}")

    def refuse_value(self, key: str) -> NoReturn:
        if self.values.get(key) is None:
            self.refuse(f"{self.path} lacks {key}")
        self.refuse(f"{self.path}.{key} is {self.values[key]!r}")

    def check(self, harmless: str, **allowed: tuple[Any, ...]) -> None:
        """`harmless` lists the keys that may hold anything. A key that is null or empty says nothing."""
        for key, value in self.values.items():
            if value in (None, {}, []) or key in harmless.split():
                continue
            if key not in allowed:
                self.refuse(f"{self.path}.{key} is a key that this server does not know")
            if _lower(value) not in allowed[key]:
                self.refuse_value(key)

    def require(self, key: str, *allowed: Any) -> Any:
        if (value := _lower(self.values.get(key))) not in allowed:
            self.refuse_value(key)
        return value

    def section(self, key: str) -> "Section":
        if not isinstance(values := self.values.get(key) or {}, dict):
            self.refuse_value(key)
        return Section(values, f"{self.path}.{key}", self.method)

    def sections(self, key: str) -> list["Section"]:
        parent = self.section(key)
        return [parent.section(name) for name in parent.values]

    def group_size(self) -> int:
        size = self.values.get("group_size")
        if size == -1:
            return _DEFAULT_GROUP
        if not isinstance(size, int) or size <= 0 or size % 8:
            self.refuse_value("group_size")
        return size

    def block(self, key: str) -> tuple[int, int]:
        match self.values.get(key):
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return rows, columns
        self.refuse_value(key)


def find_packings(config: Config) -> tuple[Packing, ...]:
    """Those that a model's config announces. None for an unquantised model."""
    described = config.get("quantization_config") or config.get("text_config", {}).get("quantization_config")
    if not described:
        return ()
    if not isinstance(described, dict):
        raise SetupError("The config's quantization_config must be a JSON object.")
    method = described.get("quant_method") or ("compressed-tensors" if "config_groups" in described else None)
    values = {key: value for key, value in described.items() if key not in ("quant_method", *_LAYER_LISTS.split())}
    top = Section(values, "quantization_config", str(method))
    if top.method.lower() in ("ascend", "modelslim") or "model_quant_type" in described:
        _refuse_modelslim("quantization_config")
    if top.method.lower() not in _METHODS:
        top.refuse(f"quantization_config.quant_method is {method!r}")
    return tuple(dict.fromkeys(_METHODS[top.method.lower()](top)))


def check_modelslim(checkpoint: Checkpoint) -> None:
    """For a checkpoint without the usual weight files: Huawei's quantiser names its own, and describes them apart."""
    if checkpoint.find(_MODELSLIM_FILE):
        _refuse_modelslim(_MODELSLIM_FILE)


def _refuse_modelslim(evidence: str) -> NoReturn:
    raise SetupError(f"This checkpoint's quantisation (ModelSlim, by its {evidence}) is not supported. {_SUPPORTED}")


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _fp8(top: Section) -> Iterator[Packing]:
    top.check(
        "weight_block_size packed_modules_mapping dequantize weight_per_tensor act_per_tensor",
        activation_scheme=("dynamic", "static"),
        fmt=("e4m3", "float8_e4m3fn"),
        scale_fmt=("float",),
        store_dtype=("fp8", "mxfp4"),
        mxfp4_block_size=(Mxfp4.group,),
    )
    if _lower(top.values.get("store_dtype")) == "mxfp4":
        yield Mxfp4(only_experts=True)
    if top.values.get("weight_block_size"):
        yield BlockFp8(*top.block("weight_block_size"))
    else:
        top.require("activation_scheme", "dynamic", "static")
        yield from (RowFp8(), RowFp8(scale_name="weight_scale_inv"))


def _awq(top: Section) -> Iterator[Packing]:
    top.require("bits", 4)
    gemm = ("gemm",)
    top.check(
        f"bits group_size sym zero_point {_GPTQ_CALIBRATION}",  # zero points are stored in any case
        version=gemm,
        format=gemm,
        checkpoint_format=gemm,
        method=("awq",),
        desc_act=(False,),
        pack_dtype=("int32",),
    )
    yield Awq(top.group_size(), symmetric=False)


def _gptq(top: Section) -> Iterator[Packing]:
    top.require("bits", 4)
    formats = ("gptq", "gptq_v2")
    # Groups are out of order only if the inputs were reordered before they were grouped.
    is_in_order = top.values.get("static_groups") or top.values.get("group_size") == -1
    rules: dict[str, tuple[Any, ...]] = {"bits": (4,), "desc_act": (False, bool(is_in_order)), "sym": (False, True)}
    top.check(
        f"group_size dynamic {_GPTQ_CALIBRATION}",
        format=formats,
        checkpoint_format=formats,
        method=("gptq",),
        is_marlin_format=(False,),
        pack_dtype=("int32",),
        **rules,
    )
    exceptions = top.sections("dynamic")
    for exception in exceptions:
        exception.check("group_size mse", **rules)
    symmetric = all(section.values.get("sym") is not False for section in (top, *exceptions))
    is_v2 = "gptq_v2" in (_lower(top.values.get("format")), _lower(top.values.get("checkpoint_format")))
    yield Gptq(top.group_size(), symmetric, zeros_are_one_less=not is_v2)


def _bitsandbytes(top: Section) -> Iterator[Packing]:
    top.check(
        "bnb_4bit_compute_dtype bnb_4bit_quant_storage bnb_4bit_quant_type bnb_4bit_use_double_quant load_in_4bit "
        "_load_in_4bit llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight llm_int8_skip_modules "
        "llm_int8_threshold",
        load_in_8bit=(False,),
        _load_in_8bit=(False,),
    )
    top.require("bnb_4bit_quant_type", "nf4")
    yield Nf4()


def _modelopt(top: Section) -> Iterator[Packing]:
    """`config_groups` only restates the algorithms."""
    nvfp4 = Nvfp4()
    fp8 = RowFp8()
    packings = {"nvfp4": nvfp4, "w4a16_nvfp4": nvfp4, "fp8": fp8, "fp8_per_channel_per_token": fp8}
    is_mixed = top.require("quant_algo", "mixed_precision", *packings) == "mixed_precision"
    harmless = "quant_algo quantized_layers config_groups producer kv_cache_scheme kv_cache_quant_algo"
    for section in (top, *top.sections("quantized_layers")):
        section.check(harmless, group_size=(Nvfp4.group,))
        if section is not top or not is_mixed:
            yield packings[section.require("quant_algo", *packings)]


def _compressed_tensors(top: Section) -> Iterator[Packing]:
    formats = ("pack-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized")
    top.check(
        "config_groups global_compression_ratio kv_cache_scheme version",
        format=(*formats, "mixed-precision"),
        quantization_status=("compressed", "frozen"),
    )
    if not (groups := top.sections("config_groups")):
        top.refuse_value("config_groups")
    for group in groups:
        group.check("targets weights input_activations output_activations", format=formats)
        if group.values.get("weights"):
            yield _compressed_weights(group.section("weights"))


def _compressed_weights(weights: Section) -> Packing:
    weights.check(
        "num_bits type strategy symmetric group_size block_structure observer observer_kwargs scale_dtype zp_dtype",
        dynamic=(False,),
        actorder=(False, "static", "weight"),
    )
    if weights.require("type", "int", "float", None) != "float":
        weights.require("num_bits", 4)
        is_by_row = weights.require("strategy", "group", "channel", None) == "channel"
        symmetric = weights.values.get("symmetric") is not False
        return PackQuantized(_DEFAULT_GROUP if is_by_row else weights.group_size(), symmetric)
    weights.require("symmetric", True, None)
    if weights.require("num_bits", 4, 8) == 8:
        if weights.require("strategy", "tensor", "channel", "block") == "block":
            return BlockFp8(*weights.block("block_structure"), scale_name="weight_scale")
        return RowFp8()
    if weights.require("group_size", Nvfp4.group, Mxfp4.group) == Nvfp4.group:
        return Nvfp4("weight_packed", "weight_global_scale", divides=True)
    return Mxfp4("weight_packed")


def _quark(top: Section) -> Iterator[Packing]:
    top.check(
        "algo_config export global_quant_config layer_quant_config layer_type_quant_config kv_cache_quant_config "
        "kv_cache_post_rope softmax_quant_spec version",
        quant_mode=("eager_mode",),
    )
    algorithms = top.values.get("algo_config") or []
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
        # These leave only changed weights behind. A rotation may also have to be applied to activations.
        step = Section({"algo_config": algorithm}, top.path, top.method).section("algo_config")
        step.require("name", "awq", "gptq", "gptaq", "qronos", "smooth", "autosmoothquant")
    export = top.section("export")
    export.check("kv_cache_group min_kv_scale pack_method weight_merge_groups", weight_format=("real_quantized",))
    exceptions = [*top.sections("layer_quant_config"), *top.sections("layer_type_quant_config")]
    for layer in (top.section("global_quant_config"), *exceptions):
        layer.check("weight input_tensors output_tensors target_device")
        if layer.values.get("weight"):
            yield _quark_weights(layer.section("weight"))


def _quark_weights(weight: Section) -> Packing:
    weight.check(
        "dtype qscheme ch_axis group_size block_size scale_format scale_type scale_calculation_mode observer_cls "
        "round_method symmetric zero_point_type enable_buffer_reuse max_input_numel",
        is_dynamic=(False,),
        is_scale_quant=(False,),
    )
    if weight.require("dtype", "fp8_e4m3", "fp4") == "fp4":
        weight.require("qscheme", "per_group")
        weight.require("group_size", Mxfp4.group)
        weight.require("scale_format", "e8m0")
        weight.require("ch_axis", -1, 1)
        return Mxfp4()
    weight.require("scale_format", "float32", None)
    granularity = weight.require("qscheme", "per_tensor", "per_channel")
    if granularity == "per_channel":
        weight.require("ch_axis", 0)
    return RowFp8()


_METHODS: dict[str, Callable[[Section], Iterator[Packing]]] = {
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "bitsandbytes": _bitsandbytes,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "quark": _quark,
}
