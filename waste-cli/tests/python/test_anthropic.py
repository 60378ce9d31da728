"""Anthropic's own client against `waste serve` on Granite."""

from typing import Literal

import anthropic
import pydantic
import pytest

# A system text replaces Granite's own, which is long.
COMMON = {"model": "claude-sonnet-4-5", "max_tokens": 60, "system": "You are a helpful assistant."}


@pytest.fixture(scope="module")
def client(base_url: str, api_key: str) -> anthropic.Anthropic:
    return anthropic.Anthropic(base_url=base_url, api_key=api_key, max_retries=0)


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def test_a_stream(client: anthropic.Anthropic) -> None:
    messages = [user("What is the capital of France? Answer in one word.")]
    with client.messages.stream(**COMMON, messages=messages) as stream:
        text = "".join(stream.text_stream)
        message = stream.get_final_message()
    assert "Paris" in text
    assert (message.content[0].text, message.stop_reason) == (text, "end_turn")


def test_a_tool_call_and_its_result(client: anthropic.Anthropic) -> None:
    cities = []

    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """The weather in a city"""
        cities.append(city)
        return '{"celsius": 23, "sky": "sunny"}'

    call, answer = client.beta.messages.tool_runner(
        model="claude-sonnet-4-5",
        max_tokens=60,
        tools=[get_weather],
        messages=[user("What is the weather in Boston?")],
    )
    assert call.stop_reason == "tool_use" and "Boston" in cities[0]
    assert "23" in answer.content[0].text
    first_prompt = call.usage.input_tokens + call.usage.cache_read_input_tokens
    assert answer.usage.cache_read_input_tokens >= first_prompt


class City(pydantic.BaseModel):
    name: str
    continent: Literal["Asia", "Europe", "Africa"]


def test_a_structured_result(client: anthropic.Anthropic) -> None:
    messages = [user("Give the name and the continent of Italy's capital, in JSON.")]
    message = client.messages.parse(**COMMON, messages=messages, output_format=City)
    assert message.parsed_output == City(name="Rome", continent="Europe")


def test_a_prefill_is_continued_up_to_a_stop_sequence(client: anthropic.Anthropic) -> None:
    messages = [user("Count from 1 to 9, with commas."), {"role": "assistant", "content": "1, 2,"}]
    message = client.messages.create(**COMMON, messages=messages, stop_sequences=["5"])
    assert (message.content[0].text, message.stop_sequence) == (" 3, 4, ", "5")


def test_a_model_that_cannot_think_answers_a_request_for_thoughts(
    client: anthropic.Anthropic,
) -> None:
    for thinking in [{"type": "enabled", "budget_tokens": 1024}, {"type": "adaptive"}]:
        options = {"thinking": thinking, "output_config": {"effort": "high"}, "max_tokens": 1}
        message = client.messages.create(**COMMON | options, messages=[user("Hi")])
        assert [block.type for block in message.content] == ["text"]
