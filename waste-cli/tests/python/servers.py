"""Running `waste serve` for a test. WASTE_BINARY is the `waste` to run."""

import os
import re
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

KEY = "a key"


@contextmanager
def serve(model: str | Path, *flags: str) -> Iterator[str]:
    """Serves a container until the block ends. Gives its URL, without `/v1`."""
    command = [os.environ["WASTE_BINARY"], "serve", model, "--quiet", "--port=0", "--api-key", KEY]
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (url := re.search(r"http://[^/\s]+", log)):
                line = server.stderr.readline()
                assert line, log
                log += line
            yield url[0]
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0
