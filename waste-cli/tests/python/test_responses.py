"""OpenAI's own client against `/v1/responses` on Granite."""

import json
from typing import Literal

import pydantic
import pytest
from openai import OpenAI


@pytest.fixture(scope="module")
def client(base_url: str, api_key: str) -> OpenAI:
    return OpenAI(base_url=f"{base_url}/v1", api_key=api_key, max_retries=0)


def test_a_stream_and_the_response_after_it(client: OpenAI) -> None:
    instructions = "Answer in one word."
    stream = client.responses.create(
        model="granite",
        instructions=instructions,
        input="What is the capital of France?",
        stream=True,
    )
    events = list(stream)
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    first = events[-1].response
    assert "Paris" in text and (first.status, first.output_text) == ("completed", text)

    second = client.responses.create(
        model="granite",
        instructions=instructions,
        input="And of Italy?",
        previous_response_id=first.id,
    )
    assert "Rome" in second.output_text
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_a_tool_call_and_its_result(client: OpenAI) -> None:
    parameters = {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": False,
    }
    tools = [
        {
            "type": "function",
            "name": "get_weather",
            "description": "The weather in a city",
            "parameters": parameters,
        }
    ]
    items = [{"role": "user", "content": "What is the weather in Boston?"}]
    with client.responses.stream(model="granite", input=items, tools=tools) as stream:
        response = stream.get_final_response()
    (call,) = response.output
    assert (call.type, call.name) == ("function_call", "get_weather")
    assert "Boston" in json.loads(call.arguments)["city"]

    result = '{"celsius": 23, "sky": "sunny"}'
    items += response.output
    items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    assert "23" in client.responses.create(model="granite", input=items, tools=tools).output_text


class City(pydantic.BaseModel):
    name: str
    continent: Literal["Asia", "Europe", "Africa"]


def test_a_structured_result(client: OpenAI) -> None:
    response = client.responses.parse(
        model="granite", input="Describe Rome in JSON.", text_format=City
    )
    assert response.output_parsed == City(name="Rome", continent="Europe")


def test_a_model_that_cannot_think_answers_whatever_the_effort(client: OpenAI) -> None:
    response = client.responses.create(
        model="granite",
        instructions="Answer in one word.",
        input="What is the capital of France?",
        reasoning={"effort": "medium", "summary": "auto"},
    )
    assert "Paris" in response.output_text
    assert response.usage.output_tokens_details.reasoning_tokens == 0
