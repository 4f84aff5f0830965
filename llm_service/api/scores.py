"""Log-probabilities, in the shapes that the two OpenAI routes give them."""

from llm_service.api.decoding import Json
from processors.text.tokenizer import Tokenizer
from protocol.generation import Logprob

_IMPOSSIBLE = -9999.0  # JSON has no infinity


class Scores:
    """One reply's. With `as_ids`, a token is spelt `token_id:123`."""

    def __init__(self, tokenizer: Tokenizer, *, as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._as_ids = as_ids
        self._spellings: dict[int, str] = {}

    def entries(self, token_ids: list[int], logprobs: list[Logprob]) -> list[Json]:
        """A chat's."""
        return [
            self._entry(token_id, logprob.value) | {"top_logprobs": [self._entry(*pair) for pair in logprob.top]}
            for token_id, logprob in zip(token_ids, logprobs, strict=True)
        ]

    def table(self, token_ids: list[int], logprobs: list[Logprob | None], offset: int) -> tuple[Json, int]:
        """A completion's, for text that starts `offset` characters in; and the offset that follows it."""
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token_id, logprob in zip(token_ids, logprobs, strict=True):
            table["tokens"].append(self._spell(token_id))
            table["token_logprobs"].append(logprob and max(_IMPOSSIBLE, logprob.value))
            table["top_logprobs"].append(logprob and self._top([*logprob.top, (token_id, logprob.value)]))
            table["text_offset"].append(offset)
            # Each UTF-8 character has exactly one byte that is not a continuation.
            offset += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token_id))
        return table, offset

    def of_prompt(self, token_ids: list[int], logprobs: list[Logprob], num_top: int) -> list[Json | None]:
        """vLLM's `prompt_logprobs`. A token has a rank only if it is among the likeliest."""
        entries: list[Json | None] = [None]  # nothing predicts the first token
        for token_id, logprob in zip(token_ids[1:], logprobs, strict=True):
            entry = {str(token_id): self._ranked(token_id, logprob.value, None)}
            for rank, (other_id, value) in enumerate(logprob.top[:num_top], 1):
                entry[str(other_id)] = self._ranked(other_id, value, rank)
            entries.append(entry)
        return entries

    def _entry(self, token_id: int, value: float) -> Json:
        data = list(self._tokenizer.token_bytes(token_id))
        return {"token": self._spell(token_id), "logprob": max(_IMPOSSIBLE, value), "bytes": data}

    def _ranked(self, token_id: int, value: float, rank: int | None) -> Json:
        return {"logprob": max(_IMPOSSIBLE, value), "rank": rank, "decoded_token": self._spell(token_id)}

    def _top(self, pairs: list[tuple[int, float]]) -> dict[str, float]:
        top: dict[str, float] = {}
        for token_id, value in pairs:
            top.setdefault(self._spell(token_id), max(_IMPOSSIBLE, value))  # the likelier of two with one spelling
        return top

    def _spell(self, token_id: int) -> str:
        if token_id not in self._spellings:
            self._spellings[token_id] = f"token_id:{token_id}" if self._as_ids else spell(self._tokenizer, token_id)
        return self._spellings[token_id]


def spell(tokenizer: Tokenizer, token_id: int) -> str:
    data = tokenizer.token_bytes(token_id)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
