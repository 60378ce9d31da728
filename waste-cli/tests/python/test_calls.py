"""Granite's tool calls, in cases where it slips without a grammar."""

import json

from openai import OpenAI
from openai.types.chat import ChatCompletionFunctionToolParam


def test_a_call_that_the_model_opens_comes_back_as_a_call(base_url: str, api_key: str) -> None:
    tool: ChatCompletionFunctionToolParam = {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "Weather of a city",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string"}},
                "required": ["city"],
            },
        },
    }
    reply = OpenAI(base_url=f"{base_url}/v1", api_key=api_key).chat.completions.create(
        model="granite",
        messages=[{"role": "user", "content": "What is the weather in Zürich and in 北京?"}],
        tools=[tool],
        max_tokens=70,
    )
    message = reply.choices[0].message
    assert message.content is None
    assert [call.function.name for call in message.tool_calls] == ["get_weather"] * 2
    assert json.loads(message.tool_calls[0].function.arguments)["city"] in ("Zürich", "Zurich")


def test_a_required_call_may_hold_any_number(base_url: str, api_key: str) -> None:
    parameters = {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]}
    reply = OpenAI(base_url=f"{base_url}/v1", api_key=api_key).chat.completions.create(
        model="granite",
        messages=[{"role": "user", "content": "Store the number 1e400."}],
        tools=[{"type": "function", "function": {"name": "store", "parameters": parameters}}],
        tool_choice="required",
        max_tokens=40,
    )
    assert reply.choices[0].finish_reason == "tool_calls"
    assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments)["x"] > 0
