"""DFlash drafts: their logits against transformers' layers, and that they change no answer."""

import json

import msgspec
import pytest
import torch

from llm_service.parallel.layout import ParallelLayout
from protocol.errors import SetupError
from protocol.generation import Filled, Sampling, Submit
from tests import goldens
from tests.llm_service import engines, groups
from tests.llm_service.dflash import KIMI_STYLE, MIMO_STYLE, QWEN_STYLE, DFlash
from tests.llm_service.engine.running.test_speculation import EAGER, LONG, preempt_once, steer
from tests.llm_service.engine.scheduling.test_handover import export, fills
from tests.llm_service.models.made import Made, make, prompt_of
from tests.llm_service.models.made_qwen import matrices_of, random_model, save
from tests.llm_service.parallel.test_replays import DP, NCCL, check_drafts
from tests.paths import KIMI, MIMO_CHECKPOINT

pytestmark = pytest.mark.usefixtures("graphs_on_cpu")


class Pair:
    """A main model and its draft, each with its oracle."""

    def __init__(self, target: Made, style):
        self.target = target
        self.draft = DFlash(target.oracle.get_input_embeddings().embedding_dim, style)
        self.options = self.draft.save(target.folder if style is MIMO_STYLE else target.folder / "draft")

    def start(self, device, **options):
        return engines.start(self.target.folder, device, **self.options | groups.SMALL | options)

    def logits(self, token_ids, num_known, count):
        """The draft's, when the first `num_known` tokens are known."""
        streams = self.target.forward(token_ids[: num_known - 1], output_hidden_states=True).hidden_states
        return self.draft.logits(self.target.oracle, streams, token_ids[num_known - 1], count)


@pytest.fixture(scope="module", params=["kimi-style", "mimo", "qwen"])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "qwen":
        model = random_model("Qwen3_5")
        return Pair(save(model, folder, dict(matrices_of(model))), QWEN_STYLE)
    if request.param == "mimo":
        return Pair(make("mimo-fused", folder), MIMO_STYLE)
    return Pair(make("m2", folder), KIMI_STYLE)


def test_logits_after_a_prefill_a_prefix_hit_and_a_hand_over(pair, device):
    submit = Submit("a", prompt_of(73), [], Sampling(1))
    engine = pair.start(device, **EAGER)
    count = engine.executor.runner.speculator.draft.num_guesses
    assert count == (pair.draft.config | pair.draft.own)["block_size"] - 1
    for num_cached in (0, 72):
        answer, logits = engines.last_logits(engine, submit)
        assert answer.progress.num_cached_tokens == num_cached
        expected = pair.logits(submit.token_ids + answer.token_ids, 74, count)
        torch.testing.assert_close(logits[1:], expected, atol=1e-3, rtol=0)

    pages = export(pair.start(device, **EAGER), groups.Golden("a", None, [submit], [], {}))["a"]
    decoder = pair.start(device, **EAGER)
    drafted = steer(decoder, {"a": []}, 0)
    remote = msgspec.structs.replace(submit, min_remote_tokens=0)
    engines.run(decoder, [remote], fill=lambda reserved: [*fills(reserved, pages), Filled(reserved.ticket, True)])
    assert decoder.num_steps == 1 and drafted == {("a", 1): expected.argmax(1).tolist()}


def test_drafts_in_a_running_answer_follow_the_oracle(pair, device):
    """With fewer tokens than the block has, after accepted and rejected ones, and across a preemption."""
    submit = Submit("a", prompt_of(70), [], Sampling(LONG))
    (whole,) = engines.run(engines.start(pair.target.folder, device), [submit])
    engine = pair.start(device, num_speculative_tokens=3)
    drafted = steer(engine, {"a": whole.token_ids}, 0.6)
    preempt_once(engine)
    assert engines.run(engine, [submit])[0].token_ids == whole.token_ids and len(drafted) > 10
    for (_, num_output), tokens in drafted.items():
        assert tokens == pair.logits(submit.token_ids + whole.token_ids, 70 + num_output, 3).argmax(1).tolist()


def test_whole_blocks_are_accepted_up_to_the_end_of_the_context(pair, device):
    submit = Submit("a", prompt_of(24), [], Sampling(LONG))
    (whole,) = engines.run(engines.start(pair.target.folder, device), [submit])
    engine = pair.start(device, max_model_len=24 + LONG)
    steer(engine, {"a": whole.token_ids}, 1)
    assert engines.run(engine, [submit])[0].token_ids == whole.token_ids
    assert engine.load().num_accepted == engine.load().num_guessed > LONG // 2


@pytest.mark.parametrize(("family", "hidden", "style"), [("kimi", 192, KIMI_STYLE), ("mimo", 64, MIMO_STYLE)])
def test_drafts_change_no_token_of_the_goldens(family, hidden, style, tmp_path, device):
    """Greedy and sampled, with media."""
    model, cases, embeddings = goldens.CHECKPOINTS[family], goldens.cases(family)[:5], {}
    options = DFlash(hidden, style).save(tmp_path)
    if family == "mimo":
        options["draft_model"] += "/dflash"
    kinds = [Sampling(LONG), Sampling(LONG, 0.9, 0.9, seed=5)]
    submits = [engines.golden_submit(family, case, kinds[n % 2], embeddings) for n, case in enumerate(cases)]
    plain = engines.run(engines.start(model, device), submits, embeddings)
    assert plain[0].token_ids[:8] == cases[0].token_ids and embeddings
    expected = {submit.request_id: answer.token_ids for submit, answer in zip(submits, plain, strict=True)}
    engine = engines.start(model, device, **options, **groups.SMALL)
    steer(engine, expected, 0.7)
    preempt_once(engine)
    assert [answer.token_ids for answer in engines.run(engine, submits, embeddings)] == list(expected.values())
    load = engine.load()
    assert load.num_preemptions == len(submits) and load.num_pages_in_use == 0
    assert 0.2 < load.num_accepted / load.num_guessed < 0.8


@pytest.mark.parametrize("layout", [{"tp": 2}, DP], ids=["tp", "dp-attention"])
def test_ranks_draft_as_one_rank_does(layout, tmp_path):
    options = DFlash(64, MIMO_STYLE).save(tmp_path)
    check_drafts(ParallelLayout(**layout, **NCCL), "mimo", **options | {"draft_model": str(tmp_path / "dflash")})


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"architectures": ["DFlash2DraftModel"]}, "not a DFlash draft"),
        ({"dflash_config": {"mask_token_id": 7, "conv_kernel_size": 2}}, "dflash_config.conv_kernel_size"),
        ({"dflash_config": {"mask_token_id": 7, "target_layer_ids": [1, 58]}}, "do not fit a model of 3"),
        ({"dflash_config": {"mask_token_id": 163838}}, "mask_token_id is not among"),
        ({"dflash_config": {"mask_token_id": None}}, "lacks 'mask_token_id'"),
        ({"num_target_layers": 61}, "another model's: its num_target_layers is 61"),
        ({"hidden_size": 64}, "another model's: its hidden_size is 64"),
        ({"attention_bias": True}, "attention_bias"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"block_size": 3}, "--num-speculative-tokens 2 at most"),
        ({"num_hidden_layers": 1}, "tensors that its config does not explain"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused(change, reason, tmp_path, device):
    draft = DFlash(192, KIMI_STYLE)
    options = draft.save(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(draft.config | change))
    with pytest.raises(SetupError, match=reason):
        engines.start(KIMI, device, num_speculative_tokens=3, **options)


def test_a_damaged_mask_embedding_is_refused(tmp_path, device):
    DFlash(64, MIMO_STYLE).save(tmp_path)
    path = tmp_path / "dflash/mask_embedding.pt"
    saved = path.read_bytes()
    for damage in (
        lambda: path.write_bytes(saved[:300]),
        lambda: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
        lambda: torch.save(path, path),  # an object that is no tensor
        lambda: torch.save(torch.ones(3), path),
    ):
        damage()
        with pytest.raises(SetupError, match=r"mask_embedding\.pt"):
            engines.start(MIMO_CHECKPOINT, device, speculative="dflash", draft_model=str(path.parent))
