"""What `epd serve` starts beside the language service, what every command logs, and where a client connects."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from protocol.errors import SetupError


@dataclass(frozen=True)
class LaunchOptions:
    encoders: Annotated[int, "Encoder processes to start. With 0 the language service encodes locally."] = 1
    prefillers: Annotated[int, "Prefill workers to start, each with the language service's engine flags."] = 0


@dataclass(frozen=True)
class HostOptions:
    nnodes: Annotated[int, "Hosts that the ranks span. Run the same command on each."] = 1
    node_rank: Annotated[int, "This host's number, from 0. Host 0 serves the API."] = 0
    master_addr: Annotated[str, "Host 0's address, where the hosts meet."] = "127.0.0.1"
    master_port: Annotated[int, "The port at which they meet."] = 29500

    def __post_init__(self) -> None:
        if not 0 <= self.node_rank < self.nnodes:
            raise SetupError(f"--node-rank {self.node_rank} must be from 0, and below --nnodes {self.nnodes}.")

    def ranks_on_each(self, num_ranks: int) -> int:
        if num_ranks % self.nnodes:
            raise SetupError(f"--nnodes {self.nnodes} must divide --tp times --pp, which is {num_ranks}.")
        return num_ranks // self.nnodes


@dataclass(frozen=True)
class BatchOptions:
    input_file: Annotated[str | None, "The requests, in OpenAI's batch format."] = None
    output_file: Annotated[str | None, "A row for each request. Answers that it already holds are kept."] = None


@dataclass(frozen=True)
class LogOptions:
    log_level: Annotated[Literal["debug", "info", "warning", "error"], "The least severe messages to show."] = "info"


@dataclass(frozen=True)
class ChatOptions:
    question: Annotated[str | None, "What to ask."] = None
    files: Annotated[tuple[str, ...], "Images, videos and recordings, told apart by their bytes."] = ()
    temperature: Annotated[float, "0 always takes the likeliest token."] = 0.0
    max_tokens: Annotated[int | None, "The longest answer. By default the server's."] = None


@dataclass(frozen=True)
class ClientOptions:
    """The last two mean what they mean to a server, so one variable serves both sides."""

    url: Annotated[str, "The server, with or without /v1."] = "http://127.0.0.1:8000"
    served_model_name: Annotated[str | None, "The model to ask for; by default, the first that it lists."] = None
    api_key: Annotated[str | None, "The server's bearer token."] = field(default=None, repr=False)
