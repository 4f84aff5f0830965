"""Bytes to normalised patches."""

import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.dispatch import kernel


@kernel
def patchify(
    frames: Tensor, out: Tensor, mean_std: Tensor, height: int, width: int, size: int, cell: int, resize: bool
) -> None:
    """Fills `out` [frames, patches, 3 * size * size] from uint8 [frames, rows, columns, 3]. Both may be strided.

    Frames are brought to `height` by `width` by a bilinear resize in float32 with no antialiasing, or else by padding
    with byte 0. Patches are listed by `cell` x `cell` squares, in raster order both among and within them.
    """
    mean, std = mean_std[:, :, None, None]
    for frame, patches in zip(frames, out, strict=True):
        x = frame.permute(2, 0, 1).float()
        if resize:
            x = F.interpolate(x[None], (height, width), mode="bilinear", align_corners=False)[0]
        else:
            x = F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1]))
        x = ((x / 255 - mean) / std).reshape(3, -1, cell, size, width // (cell * size), cell, size)
        patches.copy_(x.permute(1, 4, 2, 5, 0, 3, 6).reshape(patches.shape))
