"""Prompts against Jinja, on seeded random chats."""

import json
import random
import re
import shutil
import struct

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from agent import assistant, system, tool, user
from harness import qwen4_chat
from harness.server import Server

TEXTS = [
    "Hello",
    " two  words ",
    "\n\nline\n",
    "é 🦉",
    "",
    "\u3000x\x1f",
    '"q" \\ <b> & \x01',
    "{{ x }}",
]
MARKED = [
    "<think>\nwhy\n</think>\n\n so",
    "a</think>b</think>\n\nc",
    "<tool_response>x</tool_response>",
]


def jinja(template, **variables):
    """As transformers sets it up."""
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    return environment.from_string(template, {"add_generation_prompt": True, **variables})


def value(rng, depth=0):
    bits = struct.unpack("d", struct.pack("Q", rng.getrandbits(62)))[0]
    scalars = [True, False, None, -7, 10**25, 1.0, 0.1, 1e-7, -1e16, 12345.678, -0.0, bits]
    scalars += [2.0 ** rng.randint(-1000, 1000), *TEXTS]
    if depth > 1 or rng.random() < 0.7:
        return rng.choice(scalars)
    items = [value(rng, depth + 1) for _ in range(rng.randint(0, 3))]
    return items if rng.random() < 0.5 else {f"k{-i}é": item for i, item in enumerate(items)}


def content(rng, texts):
    parts = rng.choices(texts, k=rng.randint(1, 2))
    return "".join(parts) if rng.random() < 0.7 else [{"type": "text", "text": p} for p in parts]


def random_chat(rng, texts):
    messages = [system(content(rng, texts))] if rng.random() < 0.6 else []
    messages.append(user("Start" + rng.choice(TEXTS)))
    for _ in range(rng.randint(0, 6)):
        role = rng.choice(["user", "assistant", "assistant", "tool"])
        message = {"role": role, "content": content(rng, texts) if rng.random() < 0.9 else None}
        if role == "assistant" and rng.random() < 0.5:
            message["reasoning_content"] = rng.choice(texts)
        if role == "assistant" and rng.random() < 0.5:
            arguments = [{f"p{-j}": value(rng) for j in range(i)} for i in range(rng.randint(1, 4))]
            message["tool_calls"] = [
                {"function": {"name": "read", "arguments": a}} for a in arguments
            ]
        messages.append(message)
    tools = [{**tool(f"t{i}"), "extra": value(rng)} for i in range(rng.choice([0, 0, 1, 3]))]
    choices = {
        "enable_thinking": [True, False],
        "preserve_thinking": [True, False],
        "reasoning_effort": ["low", "medium", "xhigh"],
    }
    switches = {key: rng.choice(options) for key, options in choices.items() if rng.random() < 0.5}
    return messages, tools, switches


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8"])
def test_qwen_templates(name, templates, hybrid, tmp_path):
    folder = shutil.copytree(hybrid, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(templates[name])
    template = jinja(templates[name])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    rng = random.Random(name)
    with Server(folder, tmp_path / "cache", "--strict-prompt") as server:
        assert "warning" not in server.log
        for round in range(400):
            messages, tools, switches = random_chat(rng, TEXTS + MARKED * (round >= 20))
            want = template.render(messages=messages, tools=tools, **switches)
            body = {"messages": messages, "tools": tools, "chat_template_kwargs": switches}
            assert server.post("/apply-template", body)["prompt"] == want
            if round < 20:  # Later ones spell control tokens, which must stay text.
                usage = server.chat(**body, max_tokens=1)["usage"]
                assert usage["prompt_tokens"] == len(tokenizer.encode(want).ids)


def test_smollm2_template(smollm, tmp_path):
    template = jinja(json.loads((smollm / "tokenizer_config.json").read_text())["chat_template"])
    rng = random.Random(1)
    with Server(smollm, tmp_path) as server:
        assert "warning" not in server.log
        for _ in range(100):
            messages = [system(rng.choice(TEXTS))] * rng.randint(0, 1)
            for _ in range(rng.randint(1, 5)):
                messages.append(rng.choice([user, assistant])(rng.choice(TEXTS + MARKED)))
            prompt = server.post("/apply-template", {"messages": messages})["prompt"]
            assert prompt == template.render(messages=messages)
        for _ in range(2):
            prompt = server.post("/apply-template", {"messages": [user("x")], "tools": [tool()]})
            assert json.dumps(tool()) in prompt["prompt"]
        server.await_log("not trained on tools")
    assert server.log.count("not trained on tools") == 1


def test_an_unknown_template_gets_a_warning(templates, hybrid, tmp_path):
    folder = shutil.copytree(hybrid, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{# it's ours #}" + templates["qwen3_6"])
    with Server(folder, tmp_path / "cache") as server:
        assert "does not know this model's chat template; using the rules of Qwen3.6" in server.log
        body = {"messages": [user("x")], "tools": [tool()]}
        want = jinja(templates["qwen3_6"]).render(**body)
        assert server.post("/apply-template", body)["prompt"] == want


def split_literals(template):
    """Each line of the tool instructions in a statement of its own."""
    return template.replace("\\n- ", "' }}\n    {#- it's split #}\n    {{- '\\n- ").replace(
        "\\n\\n<tools>", '" ~ "\\n\\n<tools>'
    )


def as_plain_text(template):
    """The tool instructions between the tags, and not in a string."""
    literal = re.search(r"    {{- '(\\n\\nIf [^']*)' }}", template)
    return template.replace(literal[0], '{{- "" }}' + literal[1].replace("\\n", "\n"))


@pytest.mark.parametrize("edit", [split_literals, as_plain_text])
def test_an_edited_template_gives_the_trained_tool_instructions(edit, templates, hybrid, tmp_path):
    original = templates["qwen3_5_think"]
    assert edit(original) != original
    folder = shutil.copytree(hybrid, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(edit(original))
    with Server(folder, tmp_path / "cache") as server:
        body = {"messages": [user("x")], "tools": [tool()]}
        assert server.post("/apply-template", body)["prompt"] == jinja(original).render(**body)
        assert "tool instructions" not in server.log


def as_one_text(message):
    given = message["content"] or ""
    text = given if isinstance(given, str) else "".join(part["text"] for part in given)
    return {**message, "content": text}


def test_qwen4s_format(hybrid, tmp_path):
    folder = qwen4_chat.give_chat_format(shutil.copytree(hybrid, tmp_path / "model"))
    template = jinja(qwen4_chat.TEMPLATE, BREAK=qwen4_chat.BREAK, MARKUP=qwen4_chat.MARKUP)
    encoding = qwen4_chat.make_encoding()
    rng = random.Random(4)
    levels = {"minimal": "low", "low": "low", "medium": "high", "xhigh": "xhigh", "max": "xhigh"}
    with Server(folder, tmp_path / "cache", "--strict-prompt") as server:
        assert "using the rules of Qwen4" in server.log
        for round in range(300):
            messages, tools, switches = random_chat(rng, [*TEXTS, *MARKED[:2], "<|im_end|>", "a."])
            for _ in range(rng.randint(0, 2)):
                messages.insert(rng.randint(0, len(messages)), system(rng.choice(TEXTS)))
            level = rng.choice([*levels])
            switches["reasoning_effort"] = levels[level]
            want = template.render(messages=[*map(as_one_text, messages)], tools=tools, **switches)
            switches["reasoning_effort"] = level
            body = {"messages": messages, "tools": tools, "chat_template_kwargs": switches}
            assert server.post("/apply-template", body)["prompt"] == qwen4_chat.plain_text(want)
            if round < 60:
                usage = server.chat(**body, max_tokens=1)["usage"]
                assert usage["prompt_tokens"] == len(qwen4_chat.encode_pieces(encoding, want))
