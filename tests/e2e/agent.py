"""Messages, tools and model output for the tests to build conversations from."""

import json

CHAT = "/v1/chat/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"

SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "limit": {"type": "integer"},
        "whole": {"type": "boolean", "default": False},
    },
    "required": ["path"],
}


def tool(name="read"):
    return {
        "type": "function",
        "function": {"name": name, "description": "Reads.", "parameters": SCHEMA},
    }


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def calling(call_id, reasoning="", **arguments):
    """An assistant message with one call."""
    function = {"name": "read", "arguments": json.dumps(arguments)}
    calls = [{"id": call_id, "type": "function", "function": function}]
    return {
        "role": "assistant",
        "content": None,
        "reasoning_content": reasoning,
        "tool_calls": calls,
    }


def call_text(name="read", **arguments):
    """A call as the model writes it."""
    values = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def force(text, reasoning="Let me see.", finish="stop"):
    return {"qwarm_force": {"reasoning": reasoning, "text": text, "finish": finish}}


def message_of(answer):
    return answer["choices"][0]["message"]


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def computed(answer):
    return answer["timings"]["prompt_n"]


def logprobs(answer):
    return [(t["id"], t["logprob"]) for t in answer["choices"][0]["logprobs"]["content"]]
