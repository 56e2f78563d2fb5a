"""How far a server's log-probabilities are from another program's."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.server import ROOT, Json, Server


def errors(server: Server, want: Json, ids: list[int] | None = None) -> NDArray[np.float64]:
    """For each token, and for the likeliest one in its place."""
    body = {"prompt": ids or want["ids"], "echo": True, "logprobs": 1, "max_tokens": 0}
    got = server.post("/v1/completions", body)["choices"][0]["logprobs"]
    best = [max(top.values()) for top in got["top_logprobs"][1:]]
    theirs = np.array([want["logprobs"], want["best"]])
    return np.asarray(np.abs(np.array([got["token_logprobs"][1:], best]) - theirs), np.float64)


def golden(name: str) -> Any:
    return json.loads((ROOT / "tests" / "data" / "golden" / f"{name}.json").read_text())


def prompt_logprobs(server: Server, ids: list[int]) -> Any:
    body = {"prompt": ids, "echo": True, "logprobs": 0, "max_tokens": 0}
    return server.post("/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"][1:]
