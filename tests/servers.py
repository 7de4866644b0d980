"""`intarsia serve` as a real process."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys

import httpx
import openai
from caches import SHARED

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Served:
    def __init__(self, *arguments, **environment):
        command = [sys.executable, "-m", "intarsia", "serve", *map(str, arguments), "--port", "0", "--json"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment)
        with self.process.stdout:
            self.url = json.loads(self.process.stdout.readline())["url"]
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="secret", max_retries=0)
        self.http = httpx.Client(base_url=self.url, headers={"Authorization": "Bearer secret"}, timeout=120)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        assert self.process.wait(120) == 0

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def sent(self, path, body):
        """The connection of a request whose answer nobody reads."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"))
        connection.request("POST", path, json.dumps(body))
        return contextlib.closing(connection)

    def metric(self, name, **labels):
        wanted = ",".join(f'{key}="{value}"' for key, value in sorted(labels.items()))
        found = re.search(rf"^intarsia_{name}{{{wanted}}} (.*)", self.http.get("/metrics").text, re.M)
        return float(found[1]) if found else 0


def keeping_models():
    """An environment in which the tests optimize a real model only once between them."""
    return {"INTARSIA_DATA_DIR": f"{os.environ[SHARED]}/data"}


def real_model():
    """As the example fleet starts it."""
    return Served(SMOLLM, "--device", "cpu", **keeping_models())
