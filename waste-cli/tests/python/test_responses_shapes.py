"""`/v1/responses` against the types of the `openai` package, on a tiny random model."""

import json
from typing import Any

import openai
import pydantic
import pytest
from openai.types import ErrorObject
from openai.types.responses import InputTokenCountResponse, Response, ResponseStreamEvent
from shapes import LETTERS, SWITCH, unknown_members

Json = dict[str, Any]

COMMON = {
    "model": "any",
    "input": "Hi",
    "max_output_tokens": 4,
    "reasoning": {"effort": "none"},
    "extra_body": {"logit_bias": LETTERS},
}
LIGHT = {"type": "function", "name": "light", "parameters": SWITCH, "strict": True}
SAY = {
    "type": "custom",
    "name": "say",
    "format": {"type": "grammar", "syntax": "regex", "definition": "yes"},
}
LONG = {"max_output_tokens": 400}
KINDS = {
    "plain": {"instructions": "Be brief.", "metadata": {"a": "b"}, "temperature": 0},
    "scored": {"include": ["message.output_text.logprobs"], "top_logprobs": 2},
    "thoughts": {"reasoning": {"effort": "low"}, "include": ["reasoning.encrypted_content"]},
    "summary": {"reasoning": {"effort": "low", "summary": "auto"}},
    "empty": {"extra_body": {"logit_bias": LETTERS, "stop": [chr(int(byte)) for byte in LETTERS]}},
    "schema": LONG | {"text": {"format": {"type": "json_schema", "name": "s", "schema": SWITCH}}},
    "call": LONG | {"tools": [LIGHT], "tool_choice": {"type": "function", "name": "light"}},
    "custom": LONG | {"tools": [SAY], "tool_choice": {"type": "custom", "name": "say"}},
    "namespace": LONG
    | {
        "tools": [{"type": "namespace", "name": "home", "description": "", "tools": [LIGHT]}],
        "tool_choice": {"type": "function", "name": "light"},
    },
}
# The members that some of the package's types lack, although other clients read them: the bytes of
# a token in a delta, the name of a tool beside its arguments, and the status of a custom call.
EXTRAS = {"bytes", "name", "status"}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def client(tiny_url: str, api_key: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{tiny_url}/v1", api_key=api_key, max_retries=0)


def validate(data: Json) -> Response:
    response = Response.model_validate(data, strict=True)
    assert unknown_members(response) <= EXTRAS
    return response


def without_ids(response: Json) -> list[Json]:
    return [item | {"id": None, "call_id": None} for item in response["output"]]


@pytest.mark.parametrize("kind", KINDS)
def test_a_response_whole_streamed_and_stored(client: openai.OpenAI, kind: str) -> None:
    request = COMMON | KINDS[kind]
    whole = json.loads(client.responses.with_raw_response.create(**request).text)
    response = validate(whole)
    is_cut = kind in ["plain", "scored", "thoughts", "summary"]
    assert (
        response.status == response.output[-1].status == ("incomplete" if is_cut else "completed")
    )
    validate(json.loads(client.responses.with_raw_response.retrieve(response.id).text))

    with client.responses.with_streaming_response.create(**request, stream=True) as stream:
        lines = [line for line in stream.iter_lines() if line.startswith("data: ")]
    events = [json.loads(line.removeprefix("data: ")) for line in lines]
    for event in events:
        assert unknown_members(EVENT.validate_python(event, strict=True)) <= EXTRAS
    streamed = events[-1]["response"]
    assert without_ids(streamed) == without_ids(whole)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == streamed["output"]


@pytest.mark.parametrize("kind", ["thoughts", "schema", "call", "custom"])
def test_the_output_of_the_stream_helper_can_be_sent_back(client: openai.OpenAI, kind: str) -> None:
    with client.responses.stream(**COMMON | KINDS[kind]) as stream:
        *_, last = stream
    (item,) = last.response.output
    after = {"role": "user", "content": "And?"}
    if item.type.endswith("_call"):
        after = {"type": f"{item.type}_output", "call_id": item.call_id, "output": "Done."}

    def count(**fields: object) -> int:
        text = client.responses.input_tokens.with_raw_response.count(**fields).text
        return InputTokenCountResponse.model_validate_json(text, strict=True).input_tokens

    question = {"role": "user", "content": "Hi"}
    expected = count(input=[after], previous_response_id=last.response.id)
    for form in [item, item.model_dump(), {"type": "item_reference", "id": item.id}]:
        assert count(input=[question, form, after]) == expected > count(input=[question, after])


def test_errors(client: openai.OpenAI) -> None:
    responses, stranger = client.responses, client.with_options(api_key="another").responses
    gone = responses.create(**COMMON).id
    responses.delete(gone)
    cases = [
        (openai.BadRequestError, lambda: responses.create(**COMMON, temperature=3, stream=True)),
        (openai.BadRequestError, lambda: responses.create(**COMMON, previous_response_id=gone)),
        (openai.AuthenticationError, lambda: stranger.create(**COMMON)),
        (openai.NotFoundError, lambda: responses.retrieve(gone)),
    ]
    for kind, request in cases:
        with pytest.raises(kind) as refusal:
            request()
        error = refusal.value.response.json()["error"]
        assert ErrorObject.model_validate(error, strict=True).message
