"""Measures how many of a file's JSON Schemas qwarm accepts as strict, and validates its replies.

PYTHONPATH=tests build/venv/bin/python bench/schemas.py FILE [--replies N]

FILE has one JSON object a line, with the schema under "schema". Random weights answer each schema,
as a format and as a tool's parameters, and the jsonschema package checks every reply that ends by
itself, formats included. The exit status is 1 if one is invalid or reaches a dead end.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, validators

from harness.server import Json, Server

# The formats that qwarm enforces. Any other is an annotation.
FORMATS = [
    "date-time",
    "date",
    "time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
]


def errors_in(value: Any, schema: Any) -> list[str]:
    checker = FormatChecker(())
    checker.checkers = {
        name: Draft202012Validator.FORMAT_CHECKER.checkers[name] for name in FORMATS
    }
    validator = validators.validator_for(schema, Draft202012Validator)
    return [error.message for error in validator(schema, format_checker=checker).iter_errors(value)]


def request_for(schema: Any, use: str) -> Json:
    if use == "format":
        wanted = {"name": "answer", "schema": schema, "strict": True}
        return {"response_format": {"type": "json_schema", "json_schema": wanted}}
    function = {"name": "f", "parameters": schema, "strict": True}
    return {
        "tools": [{"type": "function", "function": function}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }


def measure(server: Server, name: str, schema: Any, use: str, settings: list[Json]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for setting in settings:
        body = {**setting, **request_for(schema, use)}
        status, answer = server.request("POST", "/v1/chat/completions", body)
        if status != 200:
            print(f"{name}, {use}: refused: {answer['error']['message']}")
            return Counter(refused=1)
        choice = answer["choices"][0]
        if choice["finish_reason"] == "length":
            is_cut_off = answer["usage"]["completion_tokens"] == body["max_tokens"]
            counts["cut off" if is_cut_off else "dead ends"] += 1
            continue
        message = choice["message"]
        calls = message.get("tool_calls")
        text = calls[0]["function"]["arguments"] if calls else message["content"]
        errors = errors_in(json.loads(text), schema)
        if errors:
            print(f"{name}, {use}: INVALID: {errors[0][:200]}")
        counts["invalid" if errors else "valid"] += 1
    return counts + Counter(accepted=1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--replies", type=int, default=2, help="for each schema and use")
    parser.add_argument("--uses", nargs="+", choices=["format", "tool"], default=["format", "tool"])
    arguments = parser.parse_args()
    lines = arguments.file.read_text(encoding="utf-8-sig").splitlines()
    cases = [json.loads(line) for line in lines if line.strip()]
    totals: dict[str, Counter[str]] = {use: Counter() for use in arguments.uses}
    with tempfile.TemporaryDirectory() as cache, Server("random:tiny", Path(cache)) as server:
        common = {
            "messages": [{"role": "user", "content": "Go."}],
            "max_tokens": 3000,
            "temperature": 1,
            "top_k": 0,
            "top_p": 1,
            "chat_template_kwargs": {"enable_thinking": False},
        }
        for number, case in enumerate(cases):
            settings = [{**common, "seed": 100 * number + n} for n in range(arguments.replies)]
            for use, total in totals.items():
                total += measure(server, str(case.get("id", number)), case["schema"], use, settings)
    columns = ["accepted", "refused", "valid", "invalid", "dead ends", "cut off"]
    print("\n| use | " + " | ".join(columns) + " |\n|-" + "|-" * len(columns) + "|")
    for use, total in totals.items():
        print(f"| {use} | " + " | ".join(str(total[column]) for column in columns) + " |")
    return int(any(total["invalid"] + total["dead ends"] for total in totals.values()))


if __name__ == "__main__":
    sys.exit(main())
