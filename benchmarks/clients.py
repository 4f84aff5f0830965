"""Unmodified clients and agent frameworks, each asking about an image and running a tool loop, streamed and not.

epd serve HuggingFaceTB/SmolVLM2-256M-Video-Instruct --override-generation-config '{"temperature": 0}'
python -m benchmarks.clients [URL]

Needs: pip install openai anthropic 'pydantic-ai-slim[openai,anthropic]' openai-agents
So small a model never calls a tool by itself, so each loop's first turn requires a call.
"""

import argparse
import asyncio
import base64
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import agents
import anthropic
import openai
import pydantic_ai
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.paths import MEDIA

PHOTO = (MEDIA / "photos/cat.jpg").read_bytes()
PHOTO_BASE64 = base64.b64encode(PHOTO).decode()
PHOTO_URL = f"data:image/jpeg;base64,{PHOTO_BASE64}"
ANIMAL = "What animal is this? Answer in one word."
WEATHER = "What is the weather in Oslo? Answer in one word."
MAX_TOKENS = 256  # some clients raise an error for an answer that the limit ends
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Today's weather in a city.", "parameters": SCHEMA}


@dataclass(frozen=True)
class Target:
    model: str
    openai: Any
    anthropic: Any
    streams: bool


Answers = tuple[str, str]  # about the photo, and about the weather


def weather(city: Literal["Oslo", "Lima"]) -> str:
    """Today's weather in a city."""
    return f"Snow in {city}."


def user(content: Any) -> dict[str, Any]:
    return {"role": "user", "content": content}


async def ask(target: Target, route: Any, final: str, **fields: Any) -> Any:
    """`final` names the stream's method that gives the whole reply."""
    if not target.streams:
        return await route.create(model=target.model, **fields)
    async with route.stream(model=target.model, **fields) as stream:
        return await getattr(stream, final)()


async def openai_chat(target: Target) -> Answers:
    async def answer(messages: list[Any], **fields: Any) -> Any:
        route = target.openai.chat.completions
        reply = await ask(target, route, "get_final_completion", messages=messages, max_tokens=MAX_TOKENS, **fields)
        return reply.choices[0].message

    seen = await answer(
        [user([{"type": "image_url", "image_url": {"url": PHOTO_URL}}, {"type": "text", "text": ANIMAL}])]
    )
    tool = {"type": "function", "function": FUNCTION}
    turn = await answer(
        [user(WEATHER)], tools=[tool], tool_choice={"type": "function", "function": {"name": "weather"}}
    )
    (call,) = turn.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": weather(**json.loads(call.function.arguments))}
    return seen.content, (await answer([user(WEATHER), turn, result], tools=[tool])).content


async def openai_responses(target: Target) -> Answers:
    answer = partial(ask, target, target.openai.responses, "get_final_response", max_output_tokens=MAX_TOKENS)
    seen = await answer(
        input=[user([{"type": "input_image", "image_url": PHOTO_URL}, {"type": "input_text", "text": ANIMAL}])]
    )
    tools = [{"type": "function", **FUNCTION}]
    (call,) = (await answer(input=WEATHER, tools=tools, tool_choice={"type": "function", "name": "weather"})).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": weather(**json.loads(call.arguments))}
    return seen.output_text, (await answer(input=[user(WEATHER), call, result], tools=tools)).output_text


async def anthropic_messages(target: Target) -> Answers:
    answer = partial(ask, target, target.anthropic.messages, "get_final_message", max_tokens=MAX_TOKENS)
    source = {"type": "base64", "media_type": "image/jpeg", "data": PHOTO_BASE64}
    seen = await answer(messages=[user([{"type": "image", "source": source}, {"type": "text", "text": ANIMAL}])])
    tools = [{"name": "weather", "description": FUNCTION["description"], "input_schema": SCHEMA}]
    (call,) = (
        await answer(messages=[user(WEATHER)], tools=tools, tool_choice={"type": "tool", "name": "weather"})
    ).content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
    told = await answer(messages=[user(WEATHER), {"role": "assistant", "content": [call]}, user([result])], tools=tools)
    return seen.content[0].text, told.content[0].text


async def pydantic_agent(kind: Any, target: Target) -> Answers:
    provider: Any = OpenAIProvider(openai_client=target.openai)
    if kind is AnthropicModel:
        provider = AnthropicProvider(anthropic_client=target.anthropic)
    model = kind(target.model, provider=provider)

    def settings(context: Any) -> Any:
        return {"tool_choice": "required" if context.run_step == 1 else "auto", "parallel_tool_calls": False}

    async def answer(agent: Any, prompt: Any) -> str:
        if not target.streams:
            return (await agent.run(prompt, model_settings={"max_tokens": MAX_TOKENS})).output
        async with agent.run_stream(prompt, model_settings={"max_tokens": MAX_TOKENS}) as stream:
            return await stream.get_output()

    seen = await answer(pydantic_ai.Agent(model), [pydantic_ai.BinaryContent(PHOTO, media_type="image/jpeg"), ANIMAL])
    return seen, await answer(pydantic_ai.Agent(model, tools=[weather], model_settings=settings), WEATHER)


async def agents_sdk(target: Target) -> Answers:
    agents.set_tracing_disabled(True)  # or it would send each run to OpenAI
    model = agents.OpenAIResponsesModel(target.model, target.openai)

    async def answer(prompt: Any, tools: list[Any], **settings: Any) -> str:
        chosen = agents.ModelSettings(max_tokens=MAX_TOKENS, **settings)
        agent = agents.Agent("Assistant", model=model, tools=tools, model_settings=chosen)
        if not target.streams:
            return (await agents.Runner.run(agent, prompt)).final_output
        run = agents.Runner.run_streamed(agent, prompt)
        async for _ in run.stream_events():
            pass
        return run.final_output

    seen = await answer(
        [user([{"type": "input_image", "image_url": PHOTO_URL}, {"type": "input_text", "text": ANIMAL}])], []
    )
    return seen, await answer(WEATHER, [agents.function_tool(weather)], tool_choice="weather")


CLIENTS: dict[str, Callable[[Target], Awaitable[Answers]]] = {
    "openai, Chat Completions": openai_chat,
    "openai, Responses": openai_responses,
    "anthropic": anthropic_messages,
    "pydantic-ai, Responses": partial(pydantic_agent, OpenAIResponsesModel),
    "pydantic-ai, Chat Completions": partial(pydantic_agent, OpenAIChatModel),
    "pydantic-ai, Messages": partial(pydantic_agent, AnthropicModel),
    "Agents SDK": agents_sdk,
}


async def count_failures(url: str) -> int:
    clients = {
        "openai": openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0),
        "anthropic": anthropic.AsyncAnthropic(base_url=url, api_key="none", max_retries=0),
    }
    model = (await clients["openai"].models.list()).data[0].id
    num_failures = 0
    for name, run in CLIENTS.items():
        for streams in (False, True):
            try:
                animal, forecast = await run(Target(model, streams=streams, **clients))
                holds = "cat" in animal.lower() and "snow" in forecast.lower()
                said = f"{animal!r}, {forecast!r}"
            except Exception as error:
                holds = False
                said = repr(error)
            num_failures += not holds
            print(f"{'ok' if holds else 'FAILED'}: {name}{', streamed' if streams else ''}: {said}", flush=True)
    return num_failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000")
    return int(asyncio.run(count_failures(parser.parse_args().url)) > 0)


if __name__ == "__main__":
    raise SystemExit(main())
