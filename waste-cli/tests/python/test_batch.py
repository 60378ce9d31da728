"""The rows of `waste batch` against the types of the `openai` package, on a tiny random model.

WASTE_BINARY is the `waste` to run.
"""

import json
import os
import subprocess
from pathlib import Path

from openai.types import BatchError, Completion, ErrorObject
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from shapes import LETTERS, unknown_members

COMMON = {"model": "any", "max_tokens": 2, "logit_bias": LETTERS}
LINES = [
    ("/v1/chat/completions", COMMON | {"messages": [{"role": "user", "content": "Hi"}]}),
    ("/v1/completions", COMMON | {"prompt": "Once"}),
    ("/v1/responses", {"model": "any", "input": "Hi", "max_output_tokens": 2}),
    ("/v1/completions", COMMON | {"prompt": "Once", "n": 0}),
    ("/v1/embeddings", {"model": "any", "input": "Hi"}),
]


def test_rows_have_the_shapes_of_the_batch_api(tmp_path: Path) -> None:
    waste, model = os.environ["WASTE_BINARY"], tmp_path / "tiny"
    requests, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    subprocess.run([waste, "synth", "tiny", model], check=True, capture_output=True)
    with requests.open("w") as file:
        for number, (url, body) in enumerate(LINES, 1):
            line = {"custom_id": f"request-{number}", "method": "POST", "url": url, "body": body}
            print(json.dumps(line), file=file)
    command = [waste, "batch", model, "--file", requests, "--out", results, "--threads=1"]
    assert subprocess.run(command, check=False, capture_output=True).returncode == 4

    rows = sorted(map(json.loads, results.read_bytes().splitlines()), key=lambda row: row["line"])
    assert [row["custom_id"] for row in rows] == [f"request-{number}" for number in range(1, 6)]
    assert len({row["id"] for row in rows if row["id"].startswith("batch_req_")}) == len(LINES)
    for row, shape in zip(rows[:3], [ChatCompletion, Completion, Response], strict=True):
        assert set(row["response"]) == {"status_code", "request_id", "body"}
        assert (row["response"]["status_code"], row["error"]) == (200, None)
        shape.model_validate(row["response"]["body"])

    refused, unknown = rows[3:]
    assert (refused["response"]["status_code"], unknown["response"]) == (400, None)
    ErrorObject.model_validate(refused["response"]["body"]["error"], strict=True)
    errors = [BatchError.model_validate(row["error"], strict=True) for row in rows[3:]]
    assert [(error.line, error.param) for error in errors] == [(4, "n"), (5, "url")]
    assert not unknown_members(errors)
