"""Ollama's own client against `waste serve` on Granite."""

import ollama
import pydantic
import pytest


@pytest.fixture(scope="module")
def client(base_url: str, api_key: str) -> ollama.Client:
    return ollama.Client(host=base_url, headers={"Authorization": f"Bearer {api_key}"})


def test_a_streamed_chat(client: ollama.Client) -> None:
    messages = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
    chunks = list(client.chat(model="granite", messages=messages, stream=True))
    assert "Paris" in "".join(chunk["message"]["content"] for chunk in chunks)
    assert (chunks[-1].done, chunks[-1].done_reason) == (True, "stop")


def get_weather(city: str) -> str:
    """The weather in a city

    Args:
        city: The name of the city
    """
    return {"Boston": '{"celsius": 23, "sky": "sunny"}'}[city]


def test_a_tool_call_and_its_result(client: ollama.Client) -> None:
    messages = [{"role": "user", "content": "What is the weather in Boston?"}]
    response = client.chat(model="granite", messages=messages, tools=[get_weather])
    (call,) = response.message.tool_calls
    result = get_weather(**call.function.arguments)
    messages.append(response.message)
    messages.append({"role": "tool", "tool_name": call.function.name, "content": result})
    final = client.chat(model="granite", messages=messages, tools=[get_weather])
    assert "23" in final.message.content


class Country(pydantic.BaseModel):
    name: str
    capital: str


def test_a_structured_result(client: ollama.Client) -> None:
    messages = [{"role": "user", "content": "Give the name and the capital of Italy in JSON."}]
    response = client.chat(model="granite", messages=messages, format=Country.model_json_schema())
    country = Country.model_validate_json(response.message.content)
    assert country == Country(name="Italy", capital="Rome")


def test_a_prompt_goes_on_from_its_context(client: ollama.Client) -> None:
    short = {"model": "granite", "options": {"num_predict": 12}}
    first = client.generate(**short, system="Be brief.", prompt="My dog is named Biscuit.")
    second = client.generate(**short, context=first.context, prompt="What is my dog's name?")
    assert "Biscuit" in second.response


def test_the_capabilities(client: ollama.Client) -> None:
    assert client.show("granite").capabilities == ["completion", "tools", "insert"]
