"""Completions and scores against transformers, on lossless Granite at exact precision.

WASTE_LOSSLESS is a lossless container of granite-3.1-1b-a400m-instruct.
"""

import os
from collections.abc import Iterator

import openai
import pytest
from servers import KEY, serve

# What transformers 5.27.1 gives in float32 for each token but the first.
SCORES = {
    "The sky is blue": [-15.18449, -1.64324, -2.76988],
    "The capital of France is Paris": [-11.29704, -1.30855, -4.35531, -1.27767, -0.0964, -6e-05],
    "The capital of France is Rome": [-11.29703, -1.30855, -4.35531, -1.27767, -7.86307, -0.15163],
}


@pytest.fixture(scope="module")
def client() -> Iterator[openai.OpenAI]:
    with serve(os.environ["WASTE_LOSSLESS"], "--precision=exact", "--ctx=64") as url:
        yield openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)


def test_prompts_get_the_scores_of_transformers(client: openai.OpenAI) -> None:
    reply = client.completions.create(
        model="any", prompt=list(SCORES), echo=True, logprobs=1, max_tokens=0
    )
    for choice, (text, scores) in zip(reply.choices, SCORES.items(), strict=True):
        first, *rest = choice.logprobs.token_logprobs
        assert first is None and rest == pytest.approx(scores, abs=1e-3)
        assert choice.text == text == "".join(choice.logprobs.tokens)


def test_the_scores_of_a_reply_follow_those_of_its_prompt(client: openai.OpenAI) -> None:
    text = "The capital of France is Paris"
    (choice,) = client.completions.create(
        model="any", prompt="The capital of France is", echo=True, logprobs=1, max_tokens=2
    ).choices
    assert choice.text == text
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(SCORES[text], abs=1e-3)


def test_each_prompt_of_a_list_gets_a_choice(client: openai.OpenAI) -> None:
    reply = client.completions.create(
        model="any", prompt=["One, two,", "Red, green,"], max_tokens=2
    )
    assert "three" in reply.choices[0].text and "blue" in reply.choices[1].text


def test_a_suffix_gives_the_reply_of_transformers(client: openai.OpenAI) -> None:
    prompt, suffix = "def add(a, b):\n", "\nprint(add(1, 2))"
    reply = client.completions.create(
        model="any", prompt=prompt, suffix=suffix, max_tokens=3, logprobs=0
    )
    # This small model is poor at the task, so the test is of its scores and not of its code.
    (choice,) = reply.choices
    assert (reply.usage.prompt_tokens, choice.text) == (21, "\n\ndef")
    assert choice.logprobs.token_logprobs == pytest.approx([-0.25532, -1.96372, -2.2176], abs=1e-3)


def test_a_prompt_may_name_control_tokens(client: openai.OpenAI) -> None:
    prompt = (
        "<|start_of_role|>user<|end_of_role|>Capital of Spain?<|end_of_text|>\n"
        "<|start_of_role|>assistant<|end_of_role|>"
    )
    reply = client.completions.create(
        model="any", prompt=prompt, max_tokens=10, extra_body={"parse_special": True}
    )
    assert reply.usage.prompt_tokens == 13 and "Madrid" in reply.choices[0].text
