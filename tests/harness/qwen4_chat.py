"""A model folder with Qwen4's chat format and a tiktoken file.

The publisher's template is not in a package. This one has its layout and its own prose. It prints
BREAK wherever the publisher's encoder ends a piece, and MARKUP before a piece that may hold control
tokens.
"""

import base64
import json
import random
from pathlib import Path

import tiktoken

from harness.models import CONTROLS, QWEN_PATTERN

BREAK, MARKUP = "\ue000", "\ue001"
TEMPLATE = r"""
{%- macro markup(text) %}{{ BREAK ~ MARKUP ~ text ~ BREAK }}{% endmacro %}
{%- set effort = 'off' if enable_thinking is false else reasoning_effort | default('high') %}
{%- set last = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}
{%- endfor %}
{{- markup('<|im_start|>system\n') ~ 'Reasoning effort is set to ' ~ effort ~ '.' }}
{%- if tools %}
    {{- markup('\n\n') ~ markup('# Tools\n\nThey stand between <tools></tools>:\n<tools>\n') }}
    {%- for tool in tools %}{{ tool | tojson ~ markup('\n') }}{% endfor %}
    {{- markup('</tools>\n\nA call has this form:\n') ~ markup('<tool_call>\n') }}
    {{- '<function=f>\n<parameter=p>\nv\n</parameter>\n</function>\n' ~ markup('</tool_call>') }}
{%- endif %}
{{- markup('<|im_end|>\n') }}
{%- for m in messages %}
    {{- markup('<|im_start|>' ~ m.role ~ '\n') }}
    {%- if m.role == 'assistant' %}
        {%- set kept = preserve_thinking is not false or loop.index0 > last.user %}
        {{- markup('<think>') ~ (m.reasoning_content | trim if kept) ~ markup('</think>') }}
        {{- m.content | trim }}
        {%- for call in m.tool_calls %}
            {{- markup('<tool_call>\n') ~ '<function=' ~ call.function.name ~ '>\n' }}
            {%- for key, value in call.function.arguments.items() %}
                {{- '<parameter=' ~ key ~ '>\n' ~ (value if value is string else value | tojson) }}
                {{- '\n</parameter>\n' }}
            {%- endfor %}
            {{- '</function>\n' ~ markup('</tool_call>') }}
        {%- endfor %}
    {%- else %}
        {{- m.content }}
    {%- endif %}
    {{- markup('\n<|im_end|>\n' if m.role == 'tool' else '<|im_end|>\n') }}
{%- endfor %}
{{- markup('<|im_start|>assistant\n<think>' ~ ('</think>' if effort == 'off')) }}
"""


def make_encoding() -> tiktoken.Encoding:
    """Some tokens have several pairs that spell them, and some have none. Others span the places
    where a piece ends."""
    rng = random.Random(4)
    words = {"".join(rng.choices("eta ", k=rng.randint(2, 5))) for _ in range(250)}
    words |= {"\n\n", ".\n", ".\n\n", "}\n", " \n", ">\n", "quick", "é"}
    merged = sorted(word.encode() for word in words)
    rng.shuffle(merged)
    ranks = {token: i for i, token in enumerate([bytes([b]) for b in range(256)] + merged)}
    controls = {text: len(ranks) + 3 + i for i, text in enumerate(CONTROLS)}
    return tiktoken.Encoding(
        "test", pat_str=QWEN_PATTERN, mergeable_ranks=ranks, special_tokens=controls
    )


def write_tiktoken(folder: Path, encoding: tiktoken.Encoding, name: str = "qwen4.tiktoken") -> None:
    """Replaces the folder's tokenizer."""
    (folder / "tokenizer.json").unlink(missing_ok=True)
    tokens = sorted(encoding.token_byte_values(), key=encoding.encode_single_token)
    lines = [f"{base64.b64encode(token).decode()} {i}\n" for i, token in enumerate(tokens)]
    (folder / name).write_text("".join(lines))
    added = {encoding.encode_single_token(t): {"content": t} for t in encoding.special_tokens_set}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))


def give_chat_format(folder: Path) -> Path:
    write_tiktoken(folder, make_encoding())
    (folder / "tokenizer-compat").mkdir()
    (folder / "tokenizer-compat" / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def plain_text(rendered: str) -> str:
    return rendered.replace(BREAK, "").replace(MARKUP, "")


def encode_pieces(encoding: tiktoken.Encoding, rendered: str) -> list[int]:
    ids: list[int] = []
    for piece in rendered.split(BREAK):
        is_markup = piece.startswith(MARKUP)
        ids += (
            encoding.encode(piece[1:], allowed_special="all")
            if is_markup
            else encoding.encode_ordinary(piece)
        )
    return ids
