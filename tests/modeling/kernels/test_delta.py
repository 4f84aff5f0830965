import pytest
import torch
import torch.nn.functional as F

from modeling.kernels.delta import DeltaMemory, convolve, delta_rule
from modeling.kernels.head_norm import norm_heads
from modeling.kernels.paged import Sequences
from tests.modeling.kernels.twins import DTYPES, assert_rows_close, on_gpu, strided

TAPS = 4


class Layer:
    """Random weights and tokens for three requests, and the plain recurrence over each request's whole text."""

    def __init__(self, sizes, length, dtype, device):
        self.key_heads, self.sharing, self.key_width, self.value_width = sizes
        self.heads, self.width = self.key_heads * self.sharing, 2 * self.key_width + self.sharing * self.value_width
        self.taps = torch.randn(TAPS, self.key_heads, self.width, device=device)
        self.decay = torch.stack((torch.logspace(0, -3, self.heads), torch.randn(self.heads))).to(device)
        self.tokens = torch.randn(3, length, self.key_heads * self.width + 2 * self.heads, device=device).to(dtype)
        self.tokens[0, 5:] = self.tokens[0, 5]  # equal keys are the worst case for solving a chunk

    def expected(self, request):
        x, gates = self.tokens[request].float().tensor_split([-2 * self.heads], 1)
        x = F.silu(
            F.conv1d(F.pad(x.T, (TAPS - 1, 0)).double(), self.taps.flatten(1).T[:, None].double(), groups=len(x.T))
        )
        x = x.T.unflatten(1, (self.key_heads, -1))
        q, k, v = x.tensor_split([self.key_width, 2 * self.key_width], -1)
        q, k = (p / (p.square().sum(-1, keepdim=True) + 1e-6).sqrt() for p in (q, k))
        q, k = (p.repeat_interleave(self.sharing, 1)[..., None] for p in (q / self.key_width**0.5, k))
        v = v.reshape(len(x), self.heads, 1, -1)
        b, a = gates.chunk(2, 1)
        fading = (-self.decay[0] * F.softplus(a + self.decay[1])).exp()
        state, out = x.new_zeros(self.heads, self.key_width, self.value_width), []
        for t in range(len(x)):
            state = state * fading[t, :, None, None]
            state = state + k[t] * b[t].sigmoid()[:, None, None] * (v[t] - (k[t] * state).sum(1, keepdim=True))
            out.append((q[t] * state).sum(1))
        return torch.stack(out).to(self.tokens.dtype)

    def dirty_memory(self, num_drafts):
        def junk(*shape):
            return torch.randn(4, *shape, device=self.taps.device)

        rings = junk(self.key_heads, TAPS - 1 + num_drafts, self.width).to(self.tokens.dtype)
        states = junk(self.heads, self.key_width, self.value_width)
        if not num_drafts:
            return rings, DeltaMemory(states)
        logs = junk(self.heads, num_drafts, self.key_width + self.value_width + 1)
        return rings, DeltaMemory(states, logs, (9 * junk(self.heads)).abs().int())


def steps(longest, num_drafts):
    """The short and the long sequences of each: (request, first position, accepted tokens, rejected tokens)."""
    n = num_drafts
    return [
        ([(2, 0, 1, 0)], [(0, 0, longest, 0), (1, 0, 2, 0)]),
        ([(0, longest, 1, n), None, (2, 1, 1 + n, 0)], [(1, 2, 17, 0)]),
        ([(0, longest + 1, 1 + n // 2, n - n // 2), (1, 19, 1 + n // 2, 0), None], [(2, 2 + n, 5, 0)]),
        ([(0, longest + 2 + n // 2, 1, 0), (1, 20 + n // 2, 1, 0), (2, 7 + n, 1, 0)], []),
    ]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("num_drafts", [0, 3])
@pytest.mark.parametrize("path", ["twin", "triton"])
@pytest.mark.parametrize(("sizes", "longest"), [((2, 2, 12, 40), 35), on_gpu((4, 3, 128, 128), 2100)])
def test_the_delta_net_follows_the_recurrence(device, dtype, path, sizes, longest, num_drafts):
    """From slots that hold rubbish, through padding, and through draft tokens that are then rejected."""
    layer = Layer(sizes, longest + 8, dtype, device)
    expected = [layer.expected(request) for request in range(3)]
    rings, memory = layer.dirty_memory(num_drafts)
    untouched = memory.states[0].clone()
    for short, long in steps(longest, num_drafts):
        rows, lengths, slots = [], [], []
        for run in short + long:
            request, first, count, num_rejected = run or (-1, 0, 0, 1)
            rejected = torch.randn_like(layer.tokens[0, :num_rejected])
            rows.append(torch.cat((layer.tokens[request, first : first + count], rejected)))
            lengths.append(first + count + num_rejected if run else 0)
            slots.append(request + 1)
        counts = [len(part) for part in rows]
        starts = torch.tensor([0, *counts]).cumsum(0)
        places = [torch.as_tensor(values).to(device, torch.int32) for values in (starts, lengths, slots)]
        sequences = Sequences(*places[:2], len(short), max(counts), max(counts[: len(short)]))

        x, gates = torch.cat(rows).tensor_split([-2 * layer.heads], 1)
        x = x.unflatten(1, (layer.key_heads, -1))
        x = getattr(convolve, path)(x, layer.taps, rings, places[2], sequences, layer.key_width)
        out = getattr(delta_rule, path)(x, gates, layer.decay, memory, places[2], sequences)
        assert out.isfinite().all()
        for run, start in zip(short + long, starts, strict=False):
            if run:
                request, first, count, _ = run
                assert_rows_close(out[start : start + count].flatten(1), expected[request][first:][:count].flatten(1))
    assert torch.equal(memory.states[0], untouched)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("heads", "width"), [(3, 12), on_gpu(20, 256), on_gpu(40, 128)])
def test_norm_heads(device, dtype, gated, heads, width):
    x, gate = (strided(5, heads * width, dtype=dtype, device=device).unflatten(1, (heads, -1)) for _ in range(2))
    gains = torch.randn(heads, width, device=device)
    expected = x.float() / (x.float().square().mean(-1, keepdim=True) + 0.1).sqrt() * gains
    expected = expected * F.silu(gate.float()) if gated else expected
    for norm in (norm_heads.twin, norm_heads.triton):
        found = strided(5, heads * width, dtype=dtype, device=device).unflatten(1, (heads, -1)).copy_(x)
        norm(found, gains, 0.1, gate if gated else None)
        assert_rows_close(found, expected.to(dtype))
