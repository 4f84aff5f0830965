import random

import msgspec
import pytest
import torch

from llm_service.parallel.layout import ParallelLayout
from protocol.errors import SetupError
from protocol.generation import Filled, Sampling, Submit
from tests import goldens
from tests.llm_service import drafts, engines, groups
from tests.llm_service.engine.scheduling.test_handover import export, fills
from tests.llm_service.models.made import VOCAB, make, prompt_of
from tests.paths import KIMI, MIMO_CHECKPOINT

pytestmark = pytest.mark.usefixtures("graphs_on_cpu")

LONG = 40  # tokens, which cross MiMo's window of 16 twice
EAGER = {"enforce_eager": True}  # a graph would hide the draft's logits from the test
IDS = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    return drafts.mimo_with_mtp(tmp_path_factory.mktemp("mtp"))


@pytest.fixture(scope="module")
def settings(with_mtp, tmp_path_factory):
    eagle = drafts.Eagle3(tmp_path_factory.mktemp("eagle"), 192, 768, **{IDS: [0, 1, 2]})
    return {
        "mimo": (with_mtp, {"speculative": "mtp"}),
        "kimi": (KIMI, {"speculative": "eagle3", "draft_model": str(eagle.folder)}),
    }


def steer(engine, answers, share_right):
    """Records the draft's own guesses after each step, then replaces them by right or wrong ones."""
    speculator, start, seen, rng = engine.executor.runner.speculator, engine.executor.start, {}, random.Random(0)
    tape, count = speculator.tape, speculator.draft.num_guesses
    engine.scheduler.governor = None  # it would stop drafts that are always wrong

    def start_and_steer(plan):
        wait = start(plan)
        for request, chunk in zip(plan.requests, plan.step.chunks, strict=True):
            if chunk.samples:
                num_known = chunk.start + len(chunk.token_ids) - chunk.num_guesses + 1
                num_known += int(speculator.shifts[chunk.seat] + speculator.num_accepted[chunk.seat])
                num_output = num_known - request.num_prompt_tokens
                places = [(num_known + ahead) % tape.shape[1] for ahead in range(count)]
                seen[request.id, num_output] = tape[chunk.seat, places].tolist()
                for place, token in zip(places, answers[request.id][num_output:], strict=False):
                    tape.data[chunk.seat, place] = token if rng.random() < share_right else token ^ 1
        return wait

    engine.executor.start = torch.inference_mode()(start_and_steer)
    return seen


def preempt_once(engine):
    scheduler, plan, preempted = engine.scheduler, engine.scheduler.plan, set()

    def preempt_then_plan():
        for request in list(scheduler.running):
            if request.num_output_tokens > LONG // 2 and request.id not in preempted:
                preempted.add(request.id)
                scheduler.preempt(request)
        return plan()

    scheduler.plan = preempt_then_plan


@pytest.mark.parametrize("name", [name for name in goldens.TEXT_GOLDENS if name.startswith("mimo")])
@pytest.mark.parametrize(("state", "tensor"), [("after_norm", "mtp"), ("before_norm", "mtp_from_prenorm")])
def test_mtp_logits_match_the_goldens(name, state, tensor, reference, device):
    cases, tensors = goldens.text_cases(folder := reference / "golden" / name)
    count = len(tensors[f"{cases[0]['name']}.{tensor}"].view(-1, 320))
    engine = engines.start(
        folder, device, speculative="mtp", num_speculative_tokens=count, mtp_state=state, **groups.SMALL | EAGER
    )
    for case in cases * 2:  # the second time, after a prefix hit
        _, logits = engines.last_logits(engine, Submit("a", case["prompt_token_ids"], [], Sampling(1)))
        torch.testing.assert_close(logits[1:], tensors[f"{case['name']}.{tensor}"].view(count, -1), atol=1e-3, rtol=0)
        (answer,) = engines.run(engine, [Submit("a", case["prompt_token_ids"], [], Sampling(16))])
        assert answer.token_ids == case["greedy_token_ids"]


@pytest.mark.parametrize(("family", "count"), [("mimo", 1), ("mimo", 3), ("kimi", 3)])
def test_guesses_change_no_token(family, count, settings, device):
    """Greedy and sampled, with media, whether guesses are all right, all wrong or mixed, and across a preemption."""
    (model, options), cases, embeddings = settings[family], goldens.cases(family)[:5], {}
    kinds = [Sampling(LONG, logprobs=1), Sampling(LONG, 0.9, 0.9, seed=5), Sampling(LONG, frequency_penalty=1.0)]
    submits = [engines.golden_submit(family, case, kinds[n % 3], embeddings) for n, case in enumerate(cases)]
    plain = engines.run(engines.start(model, device), submits, embeddings)
    assert plain[0].token_ids[:8] == cases[0].token_ids and embeddings
    expected = {submit.request_id: answer.token_ids for submit, answer in zip(submits, plain, strict=True)}
    for share_right in (1, 0, 0.6):
        engine = engines.start(model, device, num_speculative_tokens=count, **options, **groups.SMALL)
        steer(engine, expected, share_right)
        preempt_once(engine)
        answers, load = engines.run(engine, submits, embeddings), engine.load()
        assert [answer.token_ids for answer in answers] == list(expected.values())
        assert [p.value for p in answers[0].logprobs] == pytest.approx([p.value for p in plain[0].logprobs], abs=1e-3)
        assert load.num_preemptions == len(submits) and load.num_pages_in_use == 0 and load.num_guessed > LONG
        low, high = {1: (0.9, 1), 0: (0, 0.05), 0.6: (0.2, 0.8)}[share_right]
        assert low <= load.num_accepted / load.num_guessed <= high


def test_a_stop_token_among_right_guesses_ends_the_answer(with_mtp, device):
    prompt = prompt_of(30)
    (whole,) = engines.run(engines.start(with_mtp, device), [Submit("a", prompt, [], Sampling(12))])
    engine = engines.start(with_mtp, device, speculative="mtp", num_speculative_tokens=3)
    steer(engine, {"a": whole.token_ids}, 1)
    for token in whole.token_ids:
        (answer,) = engines.run(engine, [Submit("a", prompt, [], Sampling(12, stop_token_ids=frozenset([token])))])
        assert (answer.token_ids, answer.finish_reason) == (whole.token_ids[: whole.token_ids.index(token) + 1], "stop")


def test_mtp_guesses_in_a_running_answer_equal_those_after_a_fresh_prefill(with_mtp, device):
    """The goldens hold the second kind. So rows that were computed from wrong guesses have been redone."""
    prompt, options = prompt_of(21), {"speculative": "mtp", "num_speculative_tokens": 3}
    fresh = engines.start(with_mtp, device, enable_prefix_caching=False, **options | EAGER)
    (whole,) = engines.run(fresh, [Submit("a", prompt, [], Sampling(LONG))])
    running = engines.start(with_mtp, device, **options, **groups.SMALL | {"max_num_batched_tokens": 10})
    seen = steer(running, {"a": whole.token_ids}, 0.6)
    preempt_once(running)
    engines.run(running, [Submit("a", prompt, [], Sampling(LONG))])
    for (_, known), guesses in seen.items():
        _, logits = engines.last_logits(fresh, Submit("a", prompt + whole.token_ids[: known - 1], [], Sampling(1)))
        assert guesses == logits[1:].argmax(1).tolist()
    assert len(seen) > 10


def test_mtp_reads_the_rows_of_media(with_mtp, device):
    engine, embeddings = engines.start(with_mtp, device, speculative="mtp", num_speculative_tokens=2), {}
    case = next(case for case in goldens.cases("mimo") if case.media)
    submit, read = engines.golden_submit("mimo", case, Sampling(1), embeddings), []
    for layer in engine.executor.runner.speculator.draft.layers:
        layer.token_norm = lambda x, norm=layer.token_norm: read.append(x.cpu()) or norm(x)
    engines.run(engine, [submit], embeddings)
    rows = torch.frombuffer(bytearray(embeddings[submit.spans[0].key]), dtype=torch.float32).view(len(submit.spans), -1)
    for ahead, seen in enumerate(read, 1):
        assert torch.equal(seen[[span.start - ahead for span in submit.spans]], rows)
    assert len(read) == 2


@pytest.mark.parametrize(
    "config",
    [
        {IDS: [0, 1, 2]},
        {IDS: [0, 1, 2], "rope_parameters": None},
        {"eagle_config": {IDS: [-1, 0, 1]}, "norm_before_residual": True},
    ],
)
def test_eagle3_guesses_as_transformers_layers_do(config, tmp_path, device):
    target, draft = make("m2", tmp_path / "m2"), drafts.Eagle3(tmp_path / "draft", 128, VOCAB, **config)
    submit = Submit("a", prompt_of(70), [], Sampling(LONG))
    (whole,) = engines.run(engines.start(target.folder, device), [submit])
    options = {"speculative": "eagle3", "draft_model": str(draft.folder), "num_speculative_tokens": 3}
    engine = engines.start(target.folder, device, **options, **groups.SMALL)
    seen = steer(engine, {"a": whole.token_ids}, 0.6)
    preempt_once(engine)
    assert engines.run(engine, [submit])[0].token_ids == whole.token_ids and len(seen) > 10
    for (_, known), guesses in seen.items():
        assert guesses == draft.guesses(target.oracle, submit.token_ids + whole.token_ids[:known], 3)


def test_a_hand_over_carries_the_draft_layers_cache(with_mtp, device):
    options = {"speculative": "mtp", "num_speculative_tokens": 3} | groups.SMALL | EAGER
    golden = groups.Golden("a", with_mtp, [Submit("a", prompt_of(73), [], Sampling(1))], [], {})
    worker, decoder, whole = (engines.start(with_mtp, device, **options) for _ in range(3))
    pages, logits = export(worker, golden)["a"], []
    head = decoder.executor.runner.model.head
    head.logits = lambda x, compute=head.logits: logits.append(compute(x)) or logits[-1]
    submit = msgspec.structs.replace(golden.submits[0], min_remote_tokens=0)
    engines.run(decoder, [submit], fill=lambda reserved: [*fills(reserved, pages), Filled(reserved.ticket, True)])
    assert decoder.num_steps == 1
    torch.testing.assert_close(
        torch.cat(logits).cpu(), engines.last_logits(whole, golden.submits[0])[1], atol=1e-3, rtol=0
    )


def serve(engine, golden):
    assert [answer.token_ids for answer in engines.run(engine, golden.submits, golden.embeddings)] == golden.expected
    return engine.load().num_guessed


def test_ranks_guess_together(settings):
    options = settings["kimi"][1] | {"num_speculative_tokens": 2}
    assert groups.on_every_golden(ParallelLayout(tp=2, ep=2), serve, only=["kimi"], **options)["kimi"] > 0


def test_mtp_works_with_data_parallel_attention(reference):
    name = next(name for name in goldens.TEXT_GOLDENS if name.startswith("mimo"))
    layout = ParallelLayout(tp=2, dp_attention=True)
    assert groups.on_every_golden(layout, serve, only=[name], speculative="mtp")[name] > 0


def test_what_cannot_guess_is_refused(settings, tmp_path, device):
    odd = drafts.Eagle3(tmp_path / "odd", 192, 768, fc_norm=True)
    deep = drafts.Eagle3(tmp_path / "deep", 192, 768, **{IDS: [1, 30, 58]})
    for model, options, reason in [
        (MIMO_CHECKPOINT, {"speculative": "mtp"}, "has 0 MTP layers"),
        (settings["mimo"][0], {"speculative": "mtp", "num_speculative_tokens": 4}, "has 3 MTP layers"),
        (KIMI, {"speculative": "mtp"}, "needs a MiMo model"),
        (KIMI, {"speculative": "eagle3"}, "--draft-model go together"),
        (KIMI, {"speculative": "eagle3", "draft_model": str(KIMI)}, "not an EAGLE3 draft"),
        (KIMI, {"speculative": "eagle3", "draft_model": str(odd.folder)}, "sets fc_norm to True"),
        (KIMI, {"speculative": "eagle3", "draft_model": str(deep.folder)}, "do not fit a model of 3"),
        (make("text01", tmp_path / "text01").folder, {"speculative": "mtp"}, "recurrent state"),
    ]:
        with pytest.raises(SetupError, match=reason):
            engines.start(model, device, **options)
