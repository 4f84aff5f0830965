import pytest
import torch

from modeling.kernels.sampling import IN_PROMPT, IS_STOP, adjust_logits, draw_tokens
from modeling.kernels.triton import sampling
from tests.modeling.kernels.twins import DTYPES, on_gpu, strided

# temperature, top_k, top_p, min_p
SETTINGS = [
    (0, 0, 1, 0),
    (1, 0, 1, 0),
    (0.7, 0, 0.9, 0),
    (1, 1, 1, 0),
    (2, 20, 1, 0),
    (1, 40, 0.8, 0),
    (1.5, 0, 1, 0.1),
    (1, 0, 1e-9, 0),
    (1e-6, 0, 0.95, 0),
    (1e30, 5, 0.5, 0),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("vocab", "block", "repeats"), [(50, 64, 1), (150, 64, 2), on_gpu(152_576, 8192, 40)])
def test_draws_equal_the_twin_s(device, dtype, vocab, block, repeats, monkeypatch):
    monkeypatch.setattr(sampling, "_MOST_BLOCK", block)
    settings = torch.tensor(SETTINGS * repeats, device=device)
    logits = strided(len(settings), vocab, dtype=dtype, device=device).mul_(4)
    logits[:, ::7] = -torch.inf
    logits[len(SETTINGS) :: 3] = logits[len(SETTINGS) :: 3].round()  # ties at every cut
    uniforms = torch.rand(len(settings), device=device)
    got, expected = (run(logits, settings, uniforms) for run in (draw_tokens.triton, draw_tokens.twin))
    # Sums in another order move a draw only if it lies within rounding of a boundary between two tokens.
    nearby = [draw_tokens.twin(logits, settings, (uniforms + shift).clamp(0, 1 - 2**-24)) for shift in (-2e-5, 2e-5)]
    assert ((got == expected) | ((nearby[0] <= got) & (got <= nearby[1]))).all()


def test_a_row_with_one_token_left_or_none_gives_a_token_of_the_vocabulary(device):
    logits = torch.full((4, 20), -torch.inf, device=device)
    logits[:2, 13] = -5
    settings = torch.tensor([(1, 3, 0.5, 0)] * 4, device=device)
    uniforms = torch.tensor([0, 1 - 2**-24] * 2, device=device)
    assert draw_tokens.triton(logits, settings, uniforms).tolist() == [13, 13, 0, 0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("has_drafts", [False, True])
def test_adjust_logits(device, dtype, has_drafts):
    def table(rows):
        return torch.tensor(rows, dtype=torch.int32, device=device)

    vocab = 2100
    counts, in_prompt, is_stop = (torch.randint(top, (3, vocab), device=device).int() for top in (3, 2, 2))
    args = strided(4, vocab, dtype=dtype, device=device), counts | in_prompt * IN_PROMPT | is_stop * IS_STOP
    args += (torch.randn(3, vocab, device=device),)
    rows = {
        "count_rows": table([2, -1, 0, 0]),
        "bias_rows": table([-1, -1, 1, 0]),
        "penalties": torch.tensor([[1.3, 0.5, -0.2], [1, 0, 0], [0.5, 0, 2], [1, 1, 0]], device=device),
        "bars_stops": table([1, 0, 0, 1]) > 0,
        "drafted": table([[5, 5], [-1, -1], [2099, -1], [0, 7]]) if has_drafts else None,
    }
    torch.testing.assert_close(adjust_logits.triton(*args, **rows), adjust_logits.twin(*args, **rows))
