"""Images in each API, and what becomes of those that cannot be seen."""

import base64

import anthropic
import jinja2
import openai
import pytest

from agent import CHAT, MESSAGES, RESPONSES, assistant, cached, calling, result, system, user
from harness.server import Server
from harness.vision import data_url, encoded, image_part, picture, write_seeing_model

FILE = encoded(picture(320, 256))
BARE = base64.b64encode(FILE).decode()
TOKENS = 80 + 2  # With the two that enclose them.
CUT = FILE[:5000]


def text(words):
    return {"type": "text", "text": words}


def block(file):
    data = base64.b64encode(file).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def prompt_of(server, messages):
    return server.post("/apply-template", {"messages": messages})["prompt"]


def test_every_api_gives_the_model_the_same_image(fresh):
    without = fresh.chat("Look.")["usage"]["prompt_tokens"]
    client = openai.OpenAI(base_url=fresh.url + "/v1", api_key="none")
    claude = anthropic.Anthropic(base_url=fresh.url, api_key="none")
    chat = client.chat.completions.create(
        model="m", messages=[user([image_part(FILE), text("Look.")])], max_tokens=1
    )
    assert chat.usage.prompt_tokens == without + TOKENS
    parts = [{"type": "input_image", "image_url": data_url(FILE)}]
    parts.append({"type": "input_text", "text": "Look."})
    response = client.responses.create(model="m", input=[user(parts)], max_output_tokens=1)
    assert response.usage.input_tokens_details.cached_tokens > TOKENS
    messages = [user([block(FILE), text("Look.")])]
    message = claude.messages.create(model="m", messages=messages, max_tokens=1)
    assert message.usage.cache_read_input_tokens > TOKENS
    counts = [
        claude.messages.count_tokens(model="m", messages=m) for m in (messages, [user("Look.")])
    ]
    assert counts[0].input_tokens == counts[1].input_tokens + TOKENS
    body = {"messages": [user("Look.") | {"images": [BARE]}], "options": {"num_predict": 1}}
    fresh.post("/api/chat", body | {"model": "m", "stream": False})
    fresh.await_log(r"(?s)(HIT cached=(9\d|1\d\d) .*){3}")
    assert fresh.log.count(" images=1/") == 1


def test_tool_results_hold_images_in_every_api(tiny):
    def chat(file):
        messages = [user("x"), calling("a", path="p"), result("a", [image_part(file)])]
        return tiny.chat(messages)["usage"]["prompt_tokens"]

    def claude(file):
        call = {"type": "tool_use", "id": "a", "name": "read", "input": {}}
        answer = {"type": "tool_result", "tool_use_id": "a", "content": [block(file)]}
        body = {"messages": [user("x"), assistant([call]), user([answer, text("Go on.")])]}
        return tiny.post(MESSAGES + "/count_tokens", body)["input_tokens"]

    def codex(file):
        call = {"type": "function_call", "call_id": "a", "name": "view_image", "arguments": "{}"}
        output = [{"type": "input_image", "image_url": data_url(file)}]
        items = [
            user("x"),
            call,
            {"type": "function_call_output", "call_id": "a", "output": output},
        ]
        return tiny.post(RESPONSES, {"input": items, "max_output_tokens": 1})["usage"][
            "input_tokens"
        ]

    for count in (chat, claude, codex):
        assert count(encoded(picture(352, 256), "WEBP")) - count(FILE) == 8


def test_the_prompt_is_that_of_qwens_template(templates, tmp_path):
    image = image_part(FILE)
    messages = [
        user([text("  \ufffc<|image_pad|> "), image, image, text(" and ")]),
        calling("a", path="p"),
        result("a", [image, text("\nseen\n")]),
        assistant([text("Here: "), image]),
        user([image]),
    ]
    source = templates["qwen3_5_think"]
    with Server(write_seeing_model(tmp_path / "model", template=source), tmp_path / "c") as server:
        got = prompt_of(server, messages)
    messages[1]["tool_calls"][0]["function"]["arguments"] = {"path": "p"}
    template = jinja2.Environment(trim_blocks=True, lstrip_blocks=True).from_string(source)
    assert got == template.render(messages=messages, add_generation_prompt=True)


def test_base64_as_people_write_it(tiny):
    lines = base64.encodebytes(FILE).decode().replace("\n", "\r\n")
    safe = base64.urlsafe_b64encode(FILE).decode().rstrip("=")
    urls = [data_url(FILE), f"DATA:image/jpeg;charset=x;base64,{lines}", f" {safe}\n"]
    answers = [
        tiny.chat([user([{"type": "image_url", "image_url": url}])], logprobs=True) for url in urls
    ]
    assert all(answer["choices"] == answers[0]["choices"] for answer in answers)


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (image_part(CUT), "is a damaged PNG file: it is cut short"),
        (image_part(b"<svg/>"), "is not a PNG, JPEG, WebP or GIF file"),
        (image_part(encoded(picture(900, 4))), "at most 200 times the other"),
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,%%"}}, "valid base64"),
        (
            {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}},
            "fetches no URL",
        ),
        ({"type": "image", "source": {"type": "url", "url": "file:///a.png"}}, "opens no file"),
        ({"type": "input_image", "file_id": "file-1"}, "has no inline data"),
    ],
)
def test_a_bad_image_is_refused_only_while_its_sender_can_mend_it(tiny, part, cause):
    asking = user([image_part(FILE), part])
    status, answer = tiny.request("POST", CHAT, {"messages": [system("s"), asking], "stream": True})
    assert status == 400
    assert "image 2 of message 1 (user)" in answer["error"]["message"]
    assert cause in answer["error"]["message"]
    loop = [user("x"), calling("a", path="p")]
    attached = user([text("Attached image(s) from tool result:"), part])
    for messages in (
        [asking, assistant("So."), user("And?")],
        [*loop, result("a", [part])],
        [*loop, result("a", "(see image)"), attached],
    ):
        assert cause in prompt_of(tiny, messages)
        tiny.chat(messages)
    tiny.await_log(rf"message 2 \(tool\) .*{cause}.*; the model gets a note")


def test_a_note_stays_warm_after_a_restart(fresh):
    messages = [user("x"), calling("a", path="p"), result("a", [image_part(CUT), image_part(FILE)])]
    first = fresh.chat(messages)
    fresh.restart()
    assert cached(fresh.chat(messages)) > first["usage"]["prompt_tokens"] - 10


def test_an_image_in_a_system_message_becomes_a_note(tiny):
    assert "is in a system message" in prompt_of(tiny, [system([image_part(FILE)]), user("x")])


def test_limits_are_checked_before_decoding(tmp_path):
    with Server("random:tiny", tmp_path, "--ctx-size", 500, "--image-max-tokens", 70) as server:
        without = server.chat([user("")])["usage"]["prompt_tokens"]
        assert server.chat([user([image_part(FILE)])])["usage"]["prompt_tokens"] == without + 65
        for parts, cause in (
            ([image_part(b"x")] * 1025, "1025 images, and the limit is 1024"),
            ([image_part(CUT)] * 9, "context"),
        ):
            status, answer = server.request("POST", CHAT, {"messages": [user(parts)]})
            assert status == 400 and cause in answer["error"]["message"]


def test_without_a_tower_the_model_and_the_log_are_told(hybrid, tmp_path):
    for model, flags, why in (
        ("random:tiny", ["--text-only"], "started with --text-only"),
        (hybrid, [], "the model has no vision tower"),
    ):
        with Server(model, tmp_path, *flags) as server:
            messages = [user([image_part(FILE), image_part(CUT)])]
            assert prompt_of(server, messages).count("Say that you cannot see it") == 2
            server.chat(messages)
            server.await_log(f"note in place of an image: .*{why}")
            assert "loaded the vision tower" not in server.log


def test_dropped_lines_leave_images_in_place(tmp_path):
    with Server("random:tiny", tmp_path, "--drop-line", "^time") as server:
        image = image_part(FILE)
        noisy = [text("time 1\na "), image, text("\ntime 2\ntime 3 "), image, text("\ntime 4")]
        clean = [text("a "), image, text("\ntime 3 "), image]
        assert prompt_of(server, [user(noisy)]) == prompt_of(server, [user(clean)])
        assert "\ufffc" not in prompt_of(server, [user(noisy)])
