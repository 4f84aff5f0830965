"""Brings high dynamic range and wide colours, as phones record them, to sRGB. Codes are those of ITU-T H.273."""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

# Transfer functions.
PQ = 16
HLG = 18
TO_SRGB = {  # by primaries, in linear light
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],  # BT.2020
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],  # Display P3
}
WHITE_NITS = 203  # a sheet of paper in HDR, by BT.2408
KNEE = 0.75  # of that white: darker tones are kept, and all brighter ones share what is left
STEPS = 52  # puts a knot on every fifth 8-bit value

Light = NDArray[np.floating]


def is_standard(primaries: int, transfer: int) -> bool:
    return primaries not in TO_SRGB and transfer not in (PQ, HLG)


def from_gamma(image: Image.Image, gamma: float) -> Image.Image:
    """An RGB image whose values are light to the power of `gamma`. The usual 1/2.2 stands for sRGB itself."""
    if not 0.01 < gamma < 100 or abs(gamma * 2.2 - 1) < 0.05:
        return image
    levels = 255 * _from_light(np.linspace(0, 1, 256) ** (1 / gamma))
    return image.point(levels.round().astype(int).tolist() * 3)


def to_standard(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """`image` is RGB or RGBA."""
    if is_standard(primaries, transfer):
        return image
    # Codes that change nothing share a table.
    if primaries not in TO_SRGB:
        primaries = 0
    if transfer not in (PQ, HLG):
        transfer = 0
    return image.filter(_table(primaries, transfer))


@cache
def _table(primaries: int, transfer: int) -> ImageFilter.Color3DLUT:
    signal = np.indices((STEPS,) * 3)[::-1].reshape(3, -1).T / (STEPS - 1)  # red changes fastest
    light = (_to_light(signal, transfer) @ np.transpose(TO_SRGB.get(primaries, np.eye(3)))).clip(0)
    if transfer:  # channel by channel, so that highlights fade to white
        light = np.where(light < KNEE, light, KNEE + (1 - KNEE) * np.tanh((light - KNEE) / (1 - KNEE)))
    return ImageFilter.Color3DLUT(STEPS, _from_light(light).clip(0, 1).astype(np.float32))


def _from_light(light: Light) -> Light:
    return np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def _to_light(signal: Light, transfer: int) -> Light:
    """Linear, with white at 1. The HDR curves are BT.2100's, HLG's for a display of 1000 nits."""
    if transfer == PQ:
        power = signal ** (1 / 78.84375)
        return 10_000 / WHITE_NITS * ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (16384 / 2610)
    if transfer == HLG:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        return 1000 / WHITE_NITS * scene * (scene @ np.array([[0.2627], [0.678], [0.0593]])) ** 0.2
    return np.where(signal < 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
