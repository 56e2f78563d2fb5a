"""Conversations stay warm past their images, and are never taken for one with another image."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from agent import (
    assistant,
    cached,
    call_text,
    calling,
    force,
    logprobs,
    message_of,
    result,
    system,
    tool,
    user,
)
from harness.server import Server, prose
from harness.vision import encoded, image_part, picture

PLAIN = {"chat_template_kwargs": {"enable_thinking": False}, "logprobs": True}


def showing(image, words="Look."):
    return user([image_part(encoded(image)), {"type": "text", "text": words}])


def history(seed=0):
    """Two images of different shapes, with turns between and after them."""
    return [
        showing(picture(512, 160, seed), prose(40, seed)),
        assistant("A chart."),
        showing(picture(224, 320, seed), prose(30, seed + 1)),
        assistant("A table."),
        user("Compare them."),
    ]


def encodings(server, answer):
    found = server.line_of(answer).partition(" images=")[2]
    return int(found.split("/")[0]) if found else 0


@pytest.fixture(scope="module")
def cold(tmp_path_factory):
    """It reuses nothing, and drafts nothing."""
    flags = ("--disable-prefix-cache", "--draft", "none")
    with Server("random:tiny", tmp_path_factory.mktemp("unused"), *flags) as server:
        yield server


def test_follow_ups_are_exact_and_encode_only_new_images(fresh, cold):
    chat = history()
    assert encodings(fresh, fresh.chat(chat[:1], **PLAIN)) == 1
    second = fresh.chat(chat[:3], **PLAIN)
    assert cached(second) > 80 and encodings(fresh, second) == 1
    fresh.restart()
    third = fresh.chat(chat, **PLAIN)
    assert cached(third) > second["usage"]["prompt_tokens"] - 12
    assert encodings(fresh, third) == 0 and "vision tower" not in fresh.log
    assert logprobs(third) == logprobs(cold.chat(chat, **PLAIN))


def test_images_one_pixel_apart_share_nothing_past_their_start(fresh, cold):
    first = picture(256, 256)
    second = first.copy()
    second.putpixel((255, 255), tuple(value ^ 128 for value in first.getpixel((255, 255))))
    opening = system(fresh.filler(600, 1))
    before_image = fresh.chat([opening, user("")])["usage"]["prompt_tokens"]
    chats = [[opening, showing(image, prose(400, 2))] for image in (first, second)]
    answers = [fresh.chat(chat, **PLAIN) for chat in chats]
    assert 600 <= cached(answers[1]) < before_image
    assert "an image differs" in fresh.line_of(answers[1])
    assert logprobs(answers[0]) != logprobs(answers[1]) == logprobs(cold.chat(chats[1], **PLAIN))
    fresh.restart()
    for chat, answer in zip(chats, answers, strict=True):
        again = fresh.chat(chat, **PLAIN)
        assert cached(again) > before_image + 64 and logprobs(again) == logprobs(answer)


def test_a_reply_is_only_restored_after_its_own_image(fresh):
    chats = [[showing(picture(256, 256, seed))] for seed in range(2)]
    fresh.chat(chats[0], tools=[tool()], **force("Seen.", reasoning="A secret."))
    prompts = [
        fresh.post(
            "/apply-template",
            {"messages": [*chat, assistant("Seen."), result("a", "")], "tools": [tool()]},
        )["prompt"]
        for chat in chats
    ]
    assert ["A secret." in prompt for prompt in prompts] == [True, False]


def test_a_checkpoint_inside_an_image_resumes_there(fresh):
    """The interval's checkpoint falls in the image, and no later one serves the second question."""
    opening = fresh.filler(2000, 1)
    image = image_part(encoded(picture(384, 320)))
    chats = [
        [user([{"type": "text", "text": opening}, image, {"type": "text", "text": words}])]
        for words in (fresh.filler(600, 2), "Why?")
    ]
    fresh.chat(chats[0], **PLAIN)
    fresh.restart()
    resumed = fresh.chat(chats[1], **PLAIN)
    assert cached(resumed) == 2048 and encodings(fresh, resumed) == 1
    fresh.post("/v1/cache/clear")
    anew = fresh.chat(chats[1], **PLAIN)
    assert cached(anew) == 0 and encodings(fresh, anew) == 1
    assert logprobs(anew) == logprobs(resumed)


def test_recent_images_are_not_encoded_again_when_the_text_before_them_changes(fresh):
    chat = [
        user("Fix it."),
        calling("a", path="p"),
        result("a", showing(picture(256, 256))["content"]),
    ]
    fresh.chat(chat)
    chat[0] = user("Mend it.")
    answer = fresh.chat(chat)
    assert cached(answer) == 0 and encodings(fresh, answer) == 0


def test_the_next_prompt_is_computed_ahead_across_an_image(fresh):
    chat, tools = [user("Fix it.")], [tool()]
    chat.append(message_of(fresh.chat(chat, tools=tools, **force(call_text(path="a.png")))))
    chat.append(result(chat[-1]["tool_calls"][0]["id"], showing(picture(256, 256))["content"]))
    chat.append(message_of(fresh.chat(chat, tools=tools, **force("Fixed."))))
    fresh.await_log(r"AHEAD cached=\d+ prefill=\d\d+\n")
    answer = fresh.chat([*chat, user("Thanks.")], tools=tools)
    assert answer["usage"]["prompt_tokens"] - cached(answer) < 30
    assert encodings(fresh, answer) == 0


@pytest.mark.threads
@pytest.mark.parametrize("draft", ["lookup", "mtp"])
def test_drafts_and_batches_change_no_reply(cold, tmp_path, draft):
    settings = PLAIN | {"max_tokens": 12, "ignore_eos": True}
    chats = [history(seed) for seed in (0, 0, 1)] + [[user("No image.")]]
    with Server("random:tiny", tmp_path, "--draft", draft, "--draft-tokens", 3) as server:
        with ThreadPoolExecutor(len(chats)) as pool:
            answers = list(pool.map(lambda chat: server.chat(chat, **settings), chats))
        assert draft == "lookup" or all(answer["timings"]["draft_n"] for answer in answers)
    for chat, answer in list(zip(chats, answers, strict=True))[1:]:
        assert logprobs(answer) == logprobs(cold.chat(chat, **settings))


def test_a_lookup_that_runs_into_an_image_drafts_none_of_it(tmp_path):
    flags = ("--draft", "lookup", "--draft-tokens", 8, "--allow-forced-output")
    with Server("random:tiny", tmp_path, *flags) as server:
        parts = [{"type": "text", "text": "1 2 3 4"}, image_part(encoded(picture(64, 64)))]
        answer = server.chat([user(parts)], **PLAIN, **force("1 2 3 4 and so on to the end"))
        assert answer["timings"]["draft_n_accepted"] > 0
        assert message_of(answer)["content"] == "1 2 3 4 and so on to the end"


def test_a_window_spans_images(cold, tmp_path):
    chat = [*history(), assistant(prose(300, 5)), showing(picture(256, 256, 5))]
    with Server("random:tiny", tmp_path, "--attention-window", 256) as server:
        whole = server.chat(chat, **PLAIN)
        server.post("/v1/cache/clear")
        server.chat(chat[:3], **PLAIN)
        server.restart()
        resumed = server.chat(chat, **PLAIN)
    assert cached(resumed) > 150 and logprobs(resumed) == logprobs(whole)
    assert logprobs(whole) != logprobs(cold.chat(chat, **PLAIN))


def test_the_tower_leaves_with_the_model_and_comes_back(tmp_path):
    with Server("random:tiny", tmp_path, "--idle-unload", 0.05) as server:
        server.chat([showing(picture(64, 64))])
        server.await_log("(?s)images=1.*unloaded")
        assert encodings(server, server.chat([showing(picture(64, 64, 1))])) == 1
        assert server.log.count("loaded the vision tower") == 2
