"""Each kind of response against the types of the `anthropic` package, on a tiny random model."""

import string

import anthropic
import pydantic
import pytest
from anthropic.types import (
    ErrorResponse,
    Message,
    MessageTokensCount,
    ModelInfo,
    RawMessageStreamEvent,
)
from anthropic.types.beta import BetaMessage, BetaRawMessageStreamEvent
from servers import KEY
from shapes import LETTERS, SWITCH, unknown_members

QUESTION = {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}
REQUEST = QUESTION | {
    "max_tokens": 4,
    "thinking": {"type": "disabled"},
    "extra_body": {"logit_bias": LETTERS},
}
CALL = {
    "tools": [{"name": "light", "input_schema": SWITCH}],
    "tool_choice": {"type": "tool", "name": "light"},
    "max_tokens": 400,
}
# Each case has its fields, the types of its reply's blocks, and its stop reason.
CASES = {
    "plain": ({}, ["text"], "max_tokens"),
    "thoughts": ({"thinking": {"type": "adaptive"}}, ["thinking"], "max_tokens"),
    "stopped": ({"stop_sequences": list(string.ascii_lowercase)}, [], "stop_sequence"),
    "call": (CALL, ["tool_use"], "tool_use"),
}


@pytest.fixture(scope="module")
def client(tiny_url: str) -> anthropic.Anthropic:
    return anthropic.Anthropic(base_url=tiny_url, api_key=KEY, max_retries=0)


def validate(shape: object, text: str) -> pydantic.BaseModel:
    parsed = pydantic.TypeAdapter(shape).validate_json(text, strict=True)
    assert not unknown_members(parsed)
    return parsed


@pytest.mark.parametrize("kind", CASES)
def test_a_message_whole_and_streamed(client: anthropic.Anthropic, kind: str) -> None:
    fields, blocks, reason = CASES[kind]
    request = REQUEST | fields
    for route, whole_shape, event_shape in [
        (client.messages, Message, RawMessageStreamEvent),
        (client.beta.messages, BetaMessage, BetaRawMessageStreamEvent),
    ]:
        whole = validate(whole_shape, route.with_raw_response.create(**request).http_response.text)
        assert ([block.type for block in whole.content], whole.stop_reason) == (blocks, reason)
        assert (whole.stop_sequence is not None) == (reason == "stop_sequence")

        with route.with_streaming_response.create(**request, stream=True) as response:
            lines = [line for line in response.iter_lines() if line.startswith("data: ")]
        events = [line.removeprefix("data: ") for line in lines if line != 'data: {"type":"ping"}']
        first, *_, last = (validate(event_shape, event) for event in events)
        assert (first.type, last.type) == ("message_start", "message_stop")


@pytest.mark.parametrize("kind", CASES)
def test_a_stream_adds_up_to_a_message_that_can_be_sent_back(
    client: anthropic.Anthropic, kind: str
) -> None:
    def without_ids(message: Message) -> list[object]:
        keys = {"type", "text", "thinking", "signature", "name", "input"}
        return [block.model_dump(include=keys) for block in message.content]

    request = REQUEST | CASES[kind][0]
    whole = client.messages.create(**request)
    with client.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    assert without_ids(streamed) == without_ids(whole)
    assert streamed.stop_sequence == whole.stop_sequence
    assert streamed.usage.cache_read_input_tokens > 0

    calls = [block for block in streamed.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "On."} for call in calls]
    later = [
        {"role": streamed.role, "content": streamed.content},
        {"role": "user", "content": results or "Go on."},
    ]
    again = client.messages.create(**request | {"messages": request["messages"] + later})
    assert again.type == "message"


def test_a_thread_goes_on_as_if_its_history_were_sent(client: anthropic.Anthropic) -> None:
    settings = {key: value for key, value in REQUEST.items() if key != "messages"}
    thread = client.beta.messages.thread(**settings)
    for text in ["One", "Two", "Three"]:
        last = thread.send({"role": "user", "content": text})
    expected = client.beta.messages.create(**settings, messages=thread.messages[:-1])
    assert last.content == expected.content
    prompts = [m.usage.input_tokens + m.usage.cache_read_input_tokens for m in [last, expected]]
    assert prompts[0] == prompts[1] and last.usage.cache_read_input_tokens > 0


def test_counting_tokens(client: anthropic.Anthropic) -> None:
    response = client.messages.with_raw_response.count_tokens(**QUESTION).http_response
    usage = client.messages.create(**QUESTION, max_tokens=1).usage
    count = validate(MessageTokensCount, response.text)
    assert count.input_tokens == usage.input_tokens + usage.cache_read_input_tokens


def test_models(client: anthropic.Anthropic) -> None:
    (listed,) = client.models.list()
    response = client.models.with_raw_response.retrieve(listed.id).http_response
    model = ModelInfo.model_validate_json(response.text, strict=True)
    assert (model.display_name, model.max_input_tokens) == ("tiny", 4096)
    assert model.created_at == listed.created_at


def test_errors(client: anthropic.Anthropic) -> None:
    create, stranger = client.messages.create, client.with_options(api_key="another")
    cases = [
        (anthropic.BadRequestError, lambda: create(**REQUEST | {"messages": []}, stream=True)),
        (anthropic.BadRequestError, lambda: create(**REQUEST, system="word " * 1000)),
        (anthropic.AuthenticationError, lambda: stranger.messages.create(**REQUEST)),
        (anthropic.PermissionDeniedError, lambda: create(**REQUEST, extra_headers={"Origin": "x"})),
    ]
    for kind, request in cases:
        with pytest.raises(kind) as refusal:
            request()
        assert validate(ErrorResponse, refusal.value.response.text).error.message
