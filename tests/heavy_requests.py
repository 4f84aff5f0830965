"""Requests that cost one client little to send and the server much to serve. Each is a route and a body."""

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


def chat(content="Hello", **fields):
    return CHAT, {"messages": [{"role": "user", "content": content}], "max_tokens": 8, **fields}


def shaped(schema, **fields):
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return chat(response_format=response_format, enable_thinking=False, **fields)


def long_text(num_characters=17_600_000, sentence="The tide came in, and went out. "):
    return chat(sentence * (num_characters // len(sentence)))


def large_enum(size=50_000, n=64):
    return shaped({"enum": [f"item-{number * 7919}" for number in range(size)]}, n=n, max_tokens=24)


def slow_schema(seed):
    """Its compilation never ends."""
    return shaped({"allOf": [{"type": "string", "pattern": f"a{seed}-{number}"} for number in range(500)]})


def slow_gbnf(length=7000):
    """The library's reader takes time by the square of such a chain."""
    rules = "".join(f'r{number} ::= "a" r{number + 1}\n' for number in range(length))
    return chat(guided_grammar=f'root ::= r0\n{rules}r{length} ::= "b"\n')


def many_biases(size=150_000, n=16):
    return chat(logit_bias=dict.fromkeys(range(size), -1), n=n, max_tokens=32, ignore_eos=True)


def scored_prompts(count=500, length=200):
    prompts = [[(number + place) % 256 for place in range(length)] for number in range(count)]
    return COMPLETIONS, {"prompt": prompts, "echo": True, "logprobs": 20, "max_tokens": 1}


def overlong_prompts(context, count=256):
    return COMPLETIONS, {"prompt": ["The tide. " * context] * count}


def many_prompts(count=1024):
    return COMPLETIONS, {"prompt": [f"Prompt {number}" for number in range(count)], "max_tokens": 4}
