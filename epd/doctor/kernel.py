"""The doctor's trial of Triton, in a process of its own: builds one kernel, and compares it with its twin."""

import sys

import torch

from modeling.kernels.activation import silu_gate


def main(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    x = torch.randn(4, 256, device=device)
    torch.testing.assert_close(silu_gate.triton(x), silu_gate.twin(x), atol=1e-3, rtol=1e-3)


if __name__ == "__main__":
    main(torch.device(sys.argv[1]))
