"""How an encoder spends its threads and memory."""

from dataclasses import dataclass
from typing import Annotated

from protocol.errors import SetupError


@dataclass(frozen=True)
class EncoderOptions:
    embedding_cache_mb: Annotated[int, "MiB of host memory for finished embeddings; 0 keeps none."] = 1024
    decoded_media_mb: Annotated[int, "MiB of decoded media that may wait for a tower before decoding pauses."] = 1024
    media_threads: Annotated[
        int | None, "Decoding threads. By default 1 a core, up to 16. With a GPU, 2 cores are spared of 4 or more."
    ] = None
    encoder_batch_cost: Annotated[
        int | None,
        "Patches or audio frames in a batch; a larger unit runs alone. By default 16384 on a GPU, else 1024.",
    ] = None
    gpu_jpeg: Annotated[bool, "Decode large JPEGs on the GPU where torchvision is installed, except in float32."] = True
    gpu_video: Annotated[bool, "Decode H.264 on the GPU, which spares the CPU but may let a damaged video pass."] = (
        False
    )

    def __post_init__(self) -> None:
        for name, least in (
            ("embedding_cache_mb", 0),
            ("decoded_media_mb", 1),
            ("media_threads", 1),
            ("encoder_batch_cost", 1),
        ):
            if (value := getattr(self, name)) is not None and value < least:
                raise SetupError(f"--{name.replace('_', '-')} must be at least {least}, not {value}.")
