"""OpenAI's own client against `waste serve` on Granite.

WASTE_BINARY is the `waste` to run, WASTE_MODEL a container of granite-3.1-1b-a400m-instruct, and
WASTE_FIXTURES the folder of fixtures.
"""

import json
import math
import os
import re
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import servers
from openai.types.chat import ChatCompletion
from prometheus_client.parser import text_string_to_metric_families
from servers import KEY

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL = {"name": "get_weather", "description": "The weather in a city", "parameters": WEATHER}
TOOLS = [{"type": "function", "function": TOOL}]


def connect(url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)


@contextmanager
def serve(*flags: str) -> Iterator[openai.OpenAI]:
    with servers.serve(os.environ["WASTE_MODEL"], *flags) as url:
        yield connect(url)


@pytest.fixture(scope="module")
def client(base_url: str) -> openai.OpenAI:
    return connect(base_url)


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def ask(client: openai.OpenAI, text: str, **options: object) -> ChatCompletion:
    options = {"max_tokens": 60, "messages": [user(text)]} | options
    return client.chat.completions.create(model="granite", **options)


def test_chat(client: openai.OpenAI) -> None:
    reply = ask(client, "What is the capital of France? Answer in one word.")
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"
    assert [model.id for model in client.models.list()] == ["granite"]


def test_a_stream_has_whole_emoji(client: openai.OpenAI) -> None:
    question = "Repeat exactly this, and nothing else: 🦀🎉 안녕"
    stream = ask(client, question, stream=True)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    assert re.search("[\U0001f300-\U0001faff]", text) and "\ufffd" not in text
    whole = ask(client, question)
    assert text == whole.choices[0].message.content
    *_, last = ask(client, question, stream=True, stream_options={"include_usage": True})
    assert last.usage.completion_tokens == whole.usage.completion_tokens


def test_a_tool_call_and_its_result(client: openai.OpenAI) -> None:
    question = "What is the weather in Boston?"
    choice = ask(client, question, tools=TOOLS).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert "Boston" in json.loads(call.function.arguments)["city"]

    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23, "sky": "sunny"}'}
    messages = [user(question), choice.message, result]
    assert "23" in ask(client, "", messages=messages, tools=TOOLS).choices[0].message.content


def test_a_named_tool_streams_whatever_is_asked(client: openai.OpenAI) -> None:
    named = {"type": "function", "function": {"name": "get_weather"}}
    request = {"messages": [user("Tell me a joke.")], "tools": TOOLS, "tool_choice": named}
    with client.chat.completions.stream(model="granite", **request) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)


class City(pydantic.BaseModel):
    name: str
    continent: Literal["Asia", "Europe", "Africa"]
    founded: int = pydantic.Field(ge=-1000, le=2000)
    sights: list[str] = pydantic.Field(min_length=2, max_length=3)


def test_a_strict_schema(client: openai.OpenAI) -> None:
    messages = [user("Describe Rome in JSON.")]
    reply = client.chat.completions.parse(model="granite", messages=messages, response_format=City)
    city = reply.choices[0].message.parsed
    assert (city.name, city.continent) == ("Rome", "Europe")
    question = 'Which country is Rome in? Answer in JSON with the one key "country".'
    loose = ask(client, question, response_format={"type": "json_object"})
    assert json.loads(loose.choices[0].message.content) == {"country": "Italy"}


def test_logprobs(client: openai.OpenAI) -> None:
    choice = ask(client, "Say hello in Korean.", logprobs=True, top_logprobs=3).choices[0]
    tokens = choice.logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == choice.message.content
    for token in tokens:
        scores = [other.logprob for other in token.top_logprobs]
        assert scores == sorted(scores, reverse=True) and token.logprob == scores[0]
        assert len(scores) == 3 and sum(map(math.exp, scores)) <= 1.0001


def test_stop_strings(client: openai.OpenAI) -> None:
    prompt = "one, two, three,"
    choice = client.completions.create(model="", prompt=prompt, stop=["ive, si", "zzz"]).choices[0]
    assert (choice.text, choice.finish_reason) == (" four, f", "stop")
    choice = ask(client, "Count from 1 to 9, with commas.", stop="5").choices[0]
    assert choice.message.content.rstrip(", ").endswith("4")


def test_typed_errors(client: openai.OpenAI) -> None:
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(client, "Hi", temperature=3)
    assert refusal.value.param == "temperature"
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(client, "word " * 140_000, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.AuthenticationError):
        ask(client.with_options(api_key="another"), "Hi")
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("another")


def test_prometheus_reads_the_metrics(client: openai.OpenAI) -> None:
    ask(client, "Hi", max_tokens=1)
    url = str(client.base_url.join("/metrics"))
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {KEY}"})
    with urllib.request.urlopen(request) as response:
        families = text_string_to_metric_families(response.read().decode())
    values = {sample.name: sample.value for family in families for sample in family.samples}
    assert values["waste_generated_tokens_total"] > 0
    assert values["waste_peak_resident_bytes"] <= values["waste_budget_bytes"]


def test_clients_together_get_what_they_get_alone() -> None:
    def answer(client: openai.OpenAI, topic: str) -> object:
        return client.completions.create(model="", prompt=topic, max_tokens=6, logprobs=2).choices

    topics = ["The moon", "fn main", "Il était", "1 + 1 =", "Bread is", "Dear Sir", "猫は", "Why"]
    with serve("--precision=exact", "--ctx=64") as client:
        alone = [answer(client, topic) for topic in topics]
    with serve("--precision=exact", "--ctx=64") as client, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda topic: answer(client, topic), topics)) == alone


def test_a_long_history_is_reused_also_after_a_restart(tmp_path: Path) -> None:
    def turn(client: openai.OpenAI, *more: object) -> ChatCompletion:
        options = {"max_tokens": 4, "logprobs": True, "top_logprobs": 20}
        return ask(client, "", messages=[*history, *more], **options)

    article = Path(os.environ["WASTE_FIXTURES"], "public/wikitext-2/test-head.txt").read_text()
    history = [{"role": "system", "content": "Be brief."}, user(article[:6800])]
    flags = ["--precision=exact", f"--state-dir={tmp_path}"]
    with serve(*flags) as client:
        first = turn(client, user("Who is this about?"))
        assert first.usage.prompt_tokens >= 2000
        history += [user("Who is this about?"), first.choices[0].message]
        replies = [turn(client, user(text)) for text in ["Name one film.", "Name one play."]]
    with serve(*flags) as client:
        replies.append(turn(client, user("Which year comes first?")))
    last = [user("Name one play."), replies[1].choices[0].message, user("Thanks.")]
    with serve(*flags) as client:
        replies.append(turn(client, *last))
    for usage in (reply.usage for reply in replies):
        assert usage.prompt_tokens_details.cached_tokens >= 0.9 * usage.prompt_tokens
    with serve("--precision=exact") as client:
        assert turn(client, *last).choices == replies[-1].choices
