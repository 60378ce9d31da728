"""Agent loops on Granite through each real client. Only the new tokens of a step are computed."""

import json
import urllib.request
from collections.abc import Callable, Iterator

import anthropic
import ollama
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "weather", "description": "The weather in a city", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": TOOL}]
CITIES = ["Boston", "Paris", "London", "Berlin", "Rome", "Madrid", "Tokyo", "Chicago"]
RESULT = "sunny"

Questions = Iterator[dict[str, str]]
# For each response, the cached tokens if the client shows them, and whether it made a call.
Steps = Iterator[tuple[int | None, bool]]
Agent = Callable[[str, str, Questions], Steps]


def limit(was_call: bool) -> int:
    """A call needs room, whereas the answer after it may be cut short."""
    return 4 if was_call else 40


def respelled(arguments: str) -> str:
    return json.dumps(json.loads(arguments), indent=1)


def chat(url: str, key: str, questions: Questions) -> Steps:
    client, messages, calls = openai.OpenAI(base_url=url + "/v1", api_key=key), [], []
    while True:
        messages += [] if calls else [next(questions)]
        reply = client.chat.completions.create(
            model="granite", messages=messages, tools=TOOLS, max_tokens=limit(bool(calls))
        )
        messages.append(reply.choices[0].message)
        for call in (calls := reply.choices[0].message.tool_calls or []):
            call.function.arguments = respelled(call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": RESULT})
        yield reply.usage.prompt_tokens_details.cached_tokens, bool(calls)


def responses(url: str, key: str, questions: Questions) -> Steps:
    client, items, calls = openai.OpenAI(base_url=url + "/v1", api_key=key), [], []
    tools = [{"type": "function", **TOOL}]
    while True:
        items += [] if calls else [next(questions)]
        reply = client.responses.create(
            model="granite", input=items, tools=tools, max_output_tokens=limit(bool(calls))
        )
        items += reply.output
        for call in (calls := [item for item in reply.output if item.type == "function_call"]):
            call.arguments = respelled(call.arguments)
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
            )
        yield reply.usage.input_tokens_details.cached_tokens, bool(calls)


def messages(url: str, key: str, questions: Questions) -> Steps:
    client, turns, calls = anthropic.Anthropic(base_url=url, api_key=key), [], []
    tools = [{"name": TOOL["name"], "description": TOOL["description"], "input_schema": SCHEMA}]
    while True:
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": RESULT} for c in calls]
        turns.append({"role": "user", "content": results} if calls else next(questions))
        reply = client.messages.create(
            model="granite", messages=turns, tools=tools, max_tokens=limit(bool(calls))
        )
        turns.append({"role": "assistant", "content": reply.content})
        calls = [block for block in reply.content if block.type == "tool_use"]
        yield reply.usage.cache_read_input_tokens, bool(calls)


def ollama_chat(url: str, key: str, questions: Questions) -> Steps:
    client = ollama.Client(host=url, headers={"Authorization": f"Bearer {key}"})
    turns, calls = [], []
    while True:
        turns += [] if calls else [next(questions)]
        options = {"num_predict": limit(bool(calls))}
        reply = client.chat(model="granite", messages=turns, tools=TOOLS, options=options)
        turns.append(reply.message)
        for call in (calls := reply.message.tool_calls or []):
            turns.append({"role": "tool", "tool_name": call.function.name, "content": RESULT})
        yield None, bool(calls)


def counters(url: str, key: str) -> tuple[float, float]:
    """The tokens that the server has computed so far, and those that it has reused."""
    request = urllib.request.Request(url + "/metrics", headers={"Authorization": f"Bearer {key}"})
    with urllib.request.urlopen(request) as response:
        families = text_string_to_metric_families(response.read().decode())
    values = {sample.name: sample.value for family in families for sample in family.samples}
    return values["waste_pass_tokens_total"], values["waste_cached_tokens_total"]


@pytest.mark.parametrize(
    ("first", "agent"), list(enumerate([chat, responses, messages, ollama_chat]))
)
def test_ten_steps(base_url: str, api_key: str, first: int, agent: Agent) -> None:
    cities = (CITIES * 2)[first:]
    questions = ({"role": "user", "content": f"What is the weather in {c}?"} for c in cities)
    steps, known, calls = agent(base_url, api_key, questions), 0.0, 0
    for _ in range(10):
        before = counters(base_url, api_key)
        reported, is_call = next(steps)
        computed, cached = (
            new - old for new, old in zip(counters(base_url, api_key), before, strict=True)
        )
        assert cached >= known and reported in (cached, None)
        known, calls = cached + computed, calls + is_call
    assert calls > 0


def test_a_message_is_continued(base_url: str, api_key: str) -> None:
    reply = openai.OpenAI(base_url=base_url + "/v1", api_key=api_key).chat.completions.create(
        model="granite",
        messages=[
            {"role": "user", "content": "Which city is the capital of France?"},
            {"role": "assistant", "content": "The capital of France is"},
        ],
        max_tokens=3,
        extra_body={"continue_final_message": True, "add_generation_prompt": False},
    )
    assert reply.choices[0].message.content.startswith(" Paris")
