"""Each kind of response against the types of the `ollama` package, on a tiny random model."""

import asyncio
import json
import urllib.request
from typing import Any

import ollama
import pydantic
import pytest
from servers import KEY
from shapes import LETTERS

Json = dict[str, Any]

HEADERS = {"Authorization": f"Bearer {KEY}"}
COMMON = {"model": "tiny", "think": False, "options": {"num_predict": 4, "logit_bias": LETTERS}}
CHAT = COMMON | {"messages": [{"role": "user", "content": "Hi"}]}
PROMPT = COMMON | {"prompt": "Hi"}
SWITCH = {"properties": {"on": {"type": "boolean"}}, "additionalProperties": False}
CALL = {
    "tools": [{"type": "function", "function": {"name": "light", "parameters": SWITCH}}],
    "tool_choice": {"function": {"name": "light"}},
    "options": {"num_predict": 400},
}
SCORED = {"logprobs": True, "top_logprobs": 2}
REQUESTS = {
    "chat": CHAT,
    "chat with thoughts": CHAT | {"think": True},
    "chat with scores": CHAT | SCORED,
    "chat with a call": CHAT | CALL,
    "chat that loads": CHAT | {"messages": []},
    "generate": PROMPT,
    "generate with thoughts": PROMPT | {"think": "low"},
    "generate raw with scores": PROMPT | SCORED | {"raw": True},
    "generate that unloads": {"model": "tiny", "keep_alive": 0},
}
# Ollama's server sends these members, and the package's types leave them out.
EXTRAS = {"prompt_eval_cached_count", "bytes", "id", "index"}


@pytest.fixture(scope="module")
def client(tiny_url: str) -> ollama.Client:
    return ollama.Client(host=tiny_url, headers=HEADERS)


def fetch(url: str, body: Json | None = None) -> list[str]:
    """The lines of a response. As with `curl -d`, a body is sent with the type of a form."""
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(urllib.request.Request(url, data, HEADERS)) as response:
        return response.read().decode().splitlines()


def names(value: object) -> set[str]:
    """The names of the members at any depth."""
    if isinstance(value, dict):
        return set(value) | names(list(value.values()))
    return set().union(*map(names, value)) if isinstance(value, list) else set()


def validate(shape: type[pydantic.BaseModel], text: str) -> None:
    """The package's types drop the members that they do not know, which shows them up."""
    kept = shape.model_validate_json(text, strict=True).model_dump(by_alias=True)
    assert names(json.loads(text)) - names(kept) <= EXTRAS


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", REQUESTS)
def test_a_response(tiny_url: str, kind: str, stream: bool) -> None:
    route = kind.split()[0]
    lines = fetch(f"{tiny_url}/api/{route}", REQUESTS[kind] | {"stream": stream})
    for line in lines:
        validate(ollama.ChatResponse if route == "chat" else ollama.GenerateResponse, line)
    *earlier, last = parts = [json.loads(line) for line in lines]
    assert last["done"] and not any(part["done"] for part in earlier)
    for word, member in [("thoughts", "thinking"), ("scores", "logprobs"), ("call", "tool_calls")]:
        assert (word in kind) == (member in names(parts))


def test_the_descriptions_of_the_model(tiny_url: str, client: ollama.Client) -> None:
    validate(ollama.ListResponse, *fetch(f"{tiny_url}/api/tags"))
    validate(ollama.ProcessResponse, *fetch(f"{tiny_url}/api/ps"))
    validate(ollama.ShowResponse, *fetch(f"{tiny_url}/api/show", {"model": "tiny"}))
    (listed,), (running,) = client.list().models, client.ps().models
    shown = client.show(listed.model)
    assert listed.model == running.model == "tiny:latest" and listed.details == shown.details
    assert shown.modelinfo[f"{shown.details.family}.context_length"] == running.context_length


def test_the_usual_loops_give_the_whole_reply(tiny_url: str, client: ollama.Client) -> None:
    async def read() -> str:
        async with ollama.AsyncClient(host=tiny_url, headers=HEADERS) as other:
            stream = await other.chat(**CHAT, stream=True)
            return "".join([part["message"]["content"] async for part in stream])

    whole = client.chat(**CHAT).message.content
    assert len(whole) == 4 and whole == asyncio.run(read())
    assert whole == "".join(part["response"] for part in client.generate(**PROMPT, stream=True))


def test_errors(tiny_url: str, client: ollama.Client) -> None:
    bad = CHAT | {"options": {"mirostat": 1}}
    cases = [
        (400, "options.mirostat", lambda: client.chat(**bad)),
        (400, "options.mirostat", lambda: list(client.chat(**bad, stream=True))),
        (401, "API key", ollama.Client(host=tiny_url, headers={"Authorization": "Bearer x"}).list),
        (404, "no embeddings", lambda: client.embed("tiny", "Hi")),
        (404, "only the model", lambda: client.pull("another")),
    ]
    for status, cause, request in cases:
        with pytest.raises(ollama.ResponseError) as refusal:
            request()
        assert refusal.value.status_code == status and cause in refusal.value.error
