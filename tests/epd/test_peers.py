"""Commands of vLLM and SGLang, as far as the settings that they lead to. What the settings do is tested elsewhere."""

import json
import shlex
from dataclasses import replace

import pytest

from epd import flags
from epd.cli import build_parser, main
from epd.commands import COMMANDS
from epd.launcher import command_line
from epd.peers import table
from epd.peers.translate import translate
from epd.settings import SERVE_OPTIONS
from llm_service.api.options import ApiOptions
from protocol.errors import SetupError

WIDE = {"tp": 4, "ep": 4, "dp_attention": True, "all2all_backend": "all_to_all"}


def changed(command):
    """The settings that differ from their defaults."""
    given = build_parser().parse_args(["serve", *translate(shlex.split(command), SERVE_OPTIONS).arguments])
    found = {}
    for group in SERVE_OPTIONS:
        defaults = vars(group())
        found |= {name: value for name, value in vars(flags.read(group, given, {})).items() if value != defaults[name]}
    return found


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("-tp 8 -pp=2", {"tp": 8, "pp": 2}),
        ("--tensor_parallel_size=4 --enable_expert_parallel", {"tp": 4, "ep": 4}),
        ("--enable-expert-parallel --no-enable-expert-parallel -tp 2", {"tp": 2}),
        ("-dp 2 -tp 4 -ep", {"tp": 8, "ep": 8, "dp_attention": True}),
        ("--tp-size 8 --dp-size 2 --enable-dp-attention", {"tp": 8, "dp_attention": True}),
        ("--tp 8 --enable-dp-attention", {"tp": 8}),
        ("--tp 8 --attn-dp-size 8 --moe-a2a-backend none", {"tp": 8, "dp_attention": True}),
        (
            "--tp 16 --nnodes 2 --dist-init-addr [::1]:50",
            {"tp": 16, "nnodes": 2, "master_addr": "::1", "master_port": 50},
        ),
        ("-dp 4 -ep --all2all-backend deepep_low_latency --enable-dbo", WIDE | {"enable_dbo": True}),
        (
            "--tp 4 --dp 4 --enable-dp-attention --moe-a2a-backend deepep --enable-two-batch-overlap",
            WIDE | {"enable_dbo": True},
        ),
        ("--tp 4 --moe-a2a-backend deepep --enable-two-batch-overlap --ep-num-redundant-experts 4", {"tp": 4, "ep": 4}),
        ("-dp 4 -ep --all2all-backend naive", {"tp": 4, "ep": 4, "dp_attention": True}),
        ("--tp 4 --ep 4 --dp-attention --all2all-backend all_to_all", WIDE),
        ("--quantization experts_int8", {}),
        ("--quantization awq_marlin --load-format bitsandbytes", {}),
        ("--max-model-len 32K --max-running-requests 1.5k", {"max_model_len": 32768, "max_num_seqs": 1500}),
        ("--max-model-len auto --chunked-prefill-size -1 --page-size 1 --quantization fp8", {}),
        ("--mem-frac 0.7 --page-size 64", {"gpu_memory_utilization": 0.7, "block_size": 64}),
        ("--disable-radix-cache --disable-cuda-graph", {"enable_prefix_caching": False, "enforce_eager": True}),
        ("--no-enable-prefix-caching --enable-prefix-caching", {}),
        ("--dtype float --kv-cache-dtype fp8_e4m3", {"dtype": "float32", "kv_cache_dtype": "fp8"}),
        ("--log-level WARN --base-gpu-id 2", {"log_level": "warning", "device": "cuda:2"}),
        ("--generation-config vllm", {"generation_config": "none"}),
        ("--served-model-name a b c", {"served_model_name": "a", "served_model_alias": ("b", "c")}),
        ("""--allowed-origins '["http://a", "http://b"]'""", {"allowed_origins": ("http://a", "http://b")}),
        ("--allowed-origins a --allowed-origins b", {"allowed_origins": ("a", "b")}),
        ("--encoder tcp://a:1 --encoder tcp://b:1", {"encoder": ("tcp://a:1", "tcp://b:1")}),
        (
            "--speculative-algorithm NEXTN --speculative-num-steps 3",
            {"speculative": "mtp", "num_speculative_tokens": 3},
        ),
        ("--speculative-algo EAGLE3 --speculative-draft-model-path d", {"speculative": "eagle3", "draft_model": "d"}),
        (
            "--speculative-algo DFLASH --speculative-draft-model-path d --speculative-num-draft-tokens 16",
            {"speculative": "dflash", "draft_model": "d", "num_speculative_tokens": 15},
        ),
        ("""-sc '{"model": "x/K-DFlash"}'""", {"speculative": "dflash", "draft_model": "x/K-DFlash"}),
        ("""-sc '{"method": "qwen3_next_mtp"}'""", {"speculative": "mtp"}),
        ("-sc.method mtp -sc.num_speculative_tokens=2", {"speculative": "mtp", "num_speculative_tokens": 2}),
        ("""-sc '{"model": "x/EAGLE3"}'""", {"speculative": "eagle3", "draft_model": "x/EAGLE3"}),
        ("-O3 -cc.mode=3 --cudagraph-capture-sizes 1 2 4 --no-async-scheduling --no-enable-lora --runner generate", {}),
        ("--chat-template qwen2-vl --nsa-decode-backend fa3 --structured-outputs-config.enable_in_reasoning=False", {}),
        ("--tokenizer m --enable-priority-scheduling --schedule-low-priority-values-first", {}),
    ],
)
def test_their_flags_become_our_settings(command, expected):
    assert changed(f"m {command}") == {"model": "m"} | expected


@pytest.mark.parametrize(
    ("command", "name", "expected"),
    [
        (
            "--limit-mm-per-prompt.video 0 --limit_mm_per_prompt.image=2",
            "limit_mm_per_prompt",
            {"video": 0, "image": 2},
        ),
        ("--limit-mm-per-prompt image=4,video=1", "limit_mm_per_prompt", {"image": 4, "video": 1}),
        ("--language-model-only", "limit_mm_per_prompt", {"image": 0, "video": 0, "audio": 0}),
        ("""--hf-overrides '{"a": 1}' --hf-overrides.b_c.d text""", "hf_overrides", {"a": 1, "b_c": {"d": "text"}}),
        ("""--rope-scaling '{"factor": 4}'""", "hf_overrides", {"rope_scaling": {"factor": 4}}),
        (
            "--tp 2 --ep 2 --enable-eplb --ep-num-redundant-experts 32 --eplb-rebalance-num-iterations 500",
            "eplb_config",
            {"num_redundant_experts": 32, "step_interval": 500},
        ),
        (
            "-tp 2 -ep --enable-eplb --eplb-config.window_size 10 --eplb-config.use_async true",
            "eplb_config",
            {"window_size": 10},
        ),
    ],
)
def test_json_values_take_every_form(command, name, expected):
    assert json.loads(changed(command)[name]) == expected


@pytest.mark.parametrize(
    "command",
    ["--model-path m", "--model=m", "--trust-remote-code m", "--seed 1 m", "--served-model-name a m", "--api-key k m"],
)
def test_the_model_may_stand_anywhere(command):
    assert changed(command)["model"] == "m"


def test_the_command_line_beats_a_config_file(tmp_path):
    path = tmp_path / "config.yaml"
    text = "model: m\nport: 1\ntensor_parallel_size: 2\nenforce-eager: true\nserved-model-name: [a, b]\n"
    path.write_text(text.replace("\n", "\r\n"), encoding="utf-8-sig")
    expected = {"model": "m", "port": 2, "tp": 2, "enforce_eager": True, "served_model_name": "a"}
    assert changed(f"--port 2 --config {path}") == expected | {"served_model_alias": ("b",)}
    overridden = changed(f"other --served-model-name c --config {path}")
    assert (overridden["model"], overridden["served_model_name"]) == ("other", "c")
    assert "served_model_alias" not in overridden


@pytest.mark.parametrize(("ours", "expected"), [("", "theirs"), ("ours", "ours")])
def test_a_key_in_their_variable_still_guards_the_server(ours, expected, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    monkeypatch.setenv("EPD_API_KEY", ours)
    started = []
    monkeypatch.setitem(COMMANDS, "serve", replace(COMMANDS["serve"], run=started.append))
    main(["serve", "m"])
    assert started[0][ApiOptions].api_key == expected
    assert "VLLM_API_KEY" not in command_line("serve", [ApiOptions()])[1]  # `LLM` starts one that has no key


def test_a_flag_with_no_effect_is_logged_once_and_a_token_never():
    words = shlex.split("m --trust-remote-code --attention-backend fa3 --moe-backend x --hf-token hush")
    translation = translate(words, SERVE_OPTIONS)
    assert (translation.arguments, translation.variables) == (["m"], {"HF_TOKEN": "hush"})
    assert [note.split(". ")[0] for note in translation.notes] == [
        "No effect: --trust-remote-code",
        "No effect: --attention-backend, --moe-backend",
    ]


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("--enable-lora --lora-modules a=b c=d --cpu-offload-gb 4", "--enable-lora, --lora-modules: .*\n.*gb: .*--tp"),
        ("--dtype half", "--dtype half: .*bfloat16"),
        ("--quantization gguf", "--quantization gguf: .*INT4"),
        ("--max-logprobs 100", "20 at most"),
        ("--disaggregation-mode prefill", "--prefillers"),
        ("""--speculative-config '{"method": "ngram"}'""", "ngram.*--speculative mtp"),
        ("--speculative-config {method:mtp}", "single quotes"),
        ("--enable-priority-scheduling", "lowest first"),
        ("--tokenizer other", "one checkpoint"),
        ("--api-key a b", "one --api-key"),
        ("--model-path other", "Two models"),
        ("--config absent.yaml", "No such file"),
    ],
)
def test_what_we_lack_is_refused_with_the_nearest_thing(command, advice):
    with pytest.raises(SetupError, match=advice):
        changed(f"m {command}")


@pytest.mark.parametrize("word", ["--tensor-paralel-size", "--max", "--speculative-config", "--dp"])
def test_a_misspelt_flag_or_a_missing_value_is_an_error(word, capsys):
    try:
        status = main(["serve", "m", word])
    except SystemExit as stop:
        status = stop.code
    assert status in (1, 2)
    assert word in capsys.readouterr().err


def test_every_acting_row_ends_in_a_flag_of_ours():
    own = flags.by_flag(SERVE_OPTIONS)
    values = {"dist-init-addr": "a:1", "tokenizer": "m", "tokenizer-revision": "main"}
    for name in table.ACTING - {"config", "enable-priority-scheduling"}:
        if name.removeprefix("no-") not in own:
            value = values.get(name, "{}" if name.endswith(("-config", "-scaling")) else "2")
            assert changed(f"m --{name} {value if table.ARITIES[name] else ''}")["model"] == "m"


def test_no_flag_of_ours_is_listed_as_having_no_effect():
    verdicts = {name: table.judge_flag(name) for name in flags.by_flag(SERVE_OPTIONS)}
    assert [name for name, verdict in verdicts.items() if verdict and not verdict.is_refused] == []
