"""The servers that the tests of all clients share.

WASTE_BINARY is the `waste` to run, and WASTE_MODEL a container of granite-3.1-1b-a400m-instruct.
"""

import os
import subprocess
from collections.abc import Iterator

import pytest
from servers import KEY, serve


@pytest.fixture(scope="session")
def api_key() -> str:
    return KEY


@pytest.fixture(scope="session")
def base_url() -> Iterator[str]:
    """The URL of a server of Granite, without `/v1`. Its model is named `granite`."""
    with serve(os.environ["WASTE_MODEL"], "--model-id=granite") as url:
        yield url


@pytest.fixture(scope="session")
def tiny_url(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """The URL of a server of a tiny random model, without `/v1`. Its model is named `tiny`."""
    model = tmp_path_factory.mktemp("models") / "tiny"
    synth = [os.environ["WASTE_BINARY"], "synth", "tiny", model]
    subprocess.run(synth, check=True, capture_output=True)
    with serve(model, "--precision=exact", "--threads=1", "--ctx=4096") as url:
        yield url
