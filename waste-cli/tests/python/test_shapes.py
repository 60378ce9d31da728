"""Each kind of response against the types of the `openai` package, on a tiny random model.

The client builds its objects without checking them, so these tests validate the JSON itself.
WASTE_BINARY is the `waste` to run.
"""

import asyncio
import json
import urllib.request
from typing import Any, TypeVar

import openai
import openai.resources
import pydantic
import pytest
from openai.types import Completion, ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from servers import KEY
from shapes import LETTERS, SWITCH, unknown_members

Json = dict[str, Any]
Route = openai.resources.Completions | openai.resources.chat.Completions
Shape = TypeVar("Shape", bound=pydantic.BaseModel)

COMMON = {"model": "any", "max_tokens": 4, "logit_bias": LETTERS}
CHAT = COMMON | {"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": "none"}
TEXT = COMMON | {"prompt": "Once"}
CALL = {
    "tools": [{"type": "function", "function": {"name": "light", "parameters": SWITCH}}],
    "tool_choice": {"type": "function", "function": {"name": "light"}},
    "max_tokens": 400,
}
CHATS = {
    "plain": {},
    "several": {"n": 3},
    "scored": {"logprobs": True, "top_logprobs": 2},
    "bytes": {"logprobs": True, "logit_bias": {"195": 100}},
    "thoughts": {"reasoning_effort": "low"},
    "stopped": {"stop": [chr(int(byte)) for byte in LETTERS]},
    "call": CALL,
}
TEXTS = {"plain": {}, "several": {"n": 2}, "scored": {"logprobs": 2}, "echo": {"echo": True}}
# The members that this server adds to OpenAI's.
EXTRAS = {"waste", "reasoning_content"}
# The members that a model has for Anthropic's clients.
EXTRAS |= {"type", "display_name", "created_at", "lifecycle", "max_input_tokens"}


@pytest.fixture(scope="module")
def client(tiny_url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{tiny_url}/v1", api_key=KEY, max_retries=0)


def validate(shape: type[Shape], data: Json) -> Shape:
    parsed = shape.model_validate(data, strict=True)
    assert unknown_members(parsed) <= EXTRAS
    return parsed


def stream_events(route: Route, request: Json, include_usage: bool) -> list[Json]:
    """The chunks that have a choice, once what is said of `usage` has been checked."""
    options = {"stream_options": {"include_usage": True}} if include_usage else {}
    with route.with_streaming_response.create(**request, **options, stream=True) as response:
        *lines, done = [line for line in response.iter_lines() if line.startswith("data: ")]
    assert done == "data: [DONE]"
    events = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert len({(event["id"], event["created"]) for event in events}) == 1
    if include_usage:
        last = events.pop()
        shape = Completion if "prompt" in request else ChatCompletionChunk
        assert validate(shape, last).choices == [] and last["usage"]["completion_tokens"] > 0
    for event in events:
        assert len(event["choices"]) == 1
        assert event["usage"] is None if include_usage else "usage" not in event
    for index in range(request.get("n", 1)):
        choices = [event["choices"][0] for event in events if event["choices"][0]["index"] == index]
        *unfinished, reason = (choice["finish_reason"] for choice in choices)
        assert reason and not any(unfinished)
    return events


@pytest.mark.parametrize("kind", CHATS)
def test_a_whole_chat(client: openai.OpenAI, kind: str) -> None:
    data = json.loads(client.chat.completions.with_raw_response.create(**CHAT | CHATS[kind]).text)
    assert validate(ChatCompletion, data).usage.prompt_tokens_details.cached_tokens >= 0
    for choice in data["choices"]:
        message = choice["message"]
        assert message["refusal"] is None
        assert (message["content"] is None) == ("tool_calls" in message) == (kind == "call")
        assert (message["content"] == "") == (kind in ["thoughts", "stopped"])
        assert (choice["logprobs"] is None) == ("logprobs" not in CHATS[kind])


@pytest.mark.parametrize("include_usage", [False, True])
@pytest.mark.parametrize("kind", CHATS)
def test_a_streamed_chat(client: openai.OpenAI, kind: str, include_usage: bool) -> None:
    for event in stream_events(client.chat.completions, CHAT | CHATS[kind], include_usage):
        validate(ChatCompletionChunk, event)


@pytest.mark.parametrize("kind", TEXTS)
def test_a_completion_whole_and_streamed(client: openai.OpenAI, kind: str) -> None:
    request = TEXT | TEXTS[kind]
    validate(Completion, json.loads(client.completions.with_raw_response.create(**request).text))
    for include_usage in [False, True]:
        for event in stream_events(client.completions, request, include_usage):
            # The package has one type for both, which lacks the null of an unfinished choice.
            event["choices"][0]["finish_reason"] = event["choices"][0]["finish_reason"] or "stop"
            validate(Completion, event)


def test_the_usual_loops_read_the_first_choice_of_every_chunk(client: openai.OpenAI) -> None:
    async def read() -> str:
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key=KEY) as other:
            stream = await other.chat.completions.create(**CHAT, stream=True)
            return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

    stream = client.chat.completions.create(**CHAT, stream=True)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    whole = client.chat.completions.create(**CHAT).choices[0].message.content
    assert text == whole == asyncio.run(read())


@pytest.mark.parametrize("kind", ["plain", "call"])
def test_a_message_can_be_sent_back_as_it_came(client: openai.OpenAI, kind: str) -> None:
    request = CHAT | CHATS[kind]
    whole = client.chat.completions.create(**request).choices[0].message
    with client.chat.completions.stream(**request) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot.choices[0].message
    for message in [whole, whole.model_dump(), streamed]:
        calls = (streamed if message is streamed else whole).tool_calls or []
        results = [{"role": "tool", "tool_call_id": call.id, "content": "Done."} for call in calls]
        messages = [*CHAT["messages"], message, *(results or CHAT["messages"])]
        client.chat.completions.create(**CHAT | {"messages": messages})


def test_models(client: openai.OpenAI) -> None:
    page = json.loads(client.models.with_raw_response.list().text)
    (model,) = (validate(Model, entry) for entry in page["data"])
    assert page["object"] == "list"
    assert json.loads(client.models.with_raw_response.retrieve(model.id).text) == page["data"][0]


def test_errors(client: openai.OpenAI) -> None:
    chat, stranger = client.chat.completions, client.with_options(api_key="another")
    cases = [
        (openai.BadRequestError, lambda: chat.create(**CHAT, temperature=3)),
        (openai.BadRequestError, lambda: chat.create(**CHAT | {"messages": []}, stream=True)),
        (openai.AuthenticationError, stranger.models.list),
        (openai.PermissionDeniedError, lambda: client.models.list(extra_headers={"Origin": "x"})),
        (openai.NotFoundError, lambda: client.models.retrieve("another")),
        (openai.NotFoundError, client.files.list),
    ]
    for kind, request in cases:
        with pytest.raises(kind) as refusal:
            request()
        error = refusal.value.response.json()["error"]
        assert validate(ErrorObject, error).message
        assert set(error) == {"message", "type", "param", "code"}


def test_a_body_of_unknown_length(client: openai.OpenAI) -> None:
    body, url = json.dumps(CHAT).encode(), str(client.base_url.join("chat/completions"))
    parts = iter([body[:9], body[9:]])
    request = urllib.request.Request(url, parts, headers={"Authorization": f"Bearer {KEY}"})
    with urllib.request.urlopen(request) as response:
        validate(ChatCompletion, json.load(response))
