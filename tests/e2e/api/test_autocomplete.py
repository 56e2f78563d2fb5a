"""Fill-in-the-middle, with the requests that llama.vim, llama.vscode and Continue send."""

import random

import openai
import pytest

from agent import CHAT, user
from harness.server import Server, await_true, events, prose

TIMINGS = [
    f"timings/{phase}_{figure}"
    for phase in ("prompt", "predicted")
    for figure in ("n", "ms", "per_token_ms", "per_second")
]


def infill(prefix, line="", suffix="\n", files=(), **more):
    """As llama.vim sends it, but greedy."""
    return {
        "id_slot": 0,
        "input_prefix": prefix,
        "input_suffix": suffix,
        "input_extra": [{"text": t, "time": [1, 2], "filename": name} for name, t in files],
        "prompt": line,
        "n_predict": 4,
        "stop": [],
        "n_cmpl": 1,
        "n_indent": 0,
        "top_k": 1,
        "top_p": 0.9,
        "samplers": ["top_k", "top_p", "infill"],
        "stream": False,
        "cache_prompt": True,
        "t_max_prompt_ms": 500,
        "t_max_predict_ms": 0,
        "response_fields": ["content", *TIMINGS, "truncated", "tokens_cached"],
        **more,
    }


def whole(body):
    return {**body, "response_fields": []}


def test_every_route_builds_qwens_prompt(tiny):
    def complete(prompt, **more):
        body = {"prompt": prompt, "top_k": 1, "max_tokens": 12, **more}
        answer = tiny.post("/v1/completions", body)
        return answer["choices"][0]["text"], answer["usage"]["prompt_tokens"]

    fim = "<|fim_prefix|>int a;\nint b<|fim_suffix|>;\n<|fim_middle|>"
    assert complete("int a;\nint b", suffix=";\n") == complete(fim)
    files = [("x.h", "int x;\n"), ("y.h", "int y;\n")]
    repository = "<|repo_name|>project\n<|file_sep|>x.h\nint x;\n<|file_sep|>y.h\nint y;\n"
    for extra, prompt in (([], fim), (files, f"{repository}<|file_sep|>file\n{fim}")):
        body = infill("int a;\n", "int b", ";\n", extra, n_predict=12)
        answer = tiny.post("/infill", whole(body))
        assert (answer["content"], answer["tokens_evaluated"]) == complete(prompt)
    chosen = tiny.post("/infill", body | {"response_fields": [*body["response_fields"], "no/such"]})
    assert list(chosen) == body["response_fields"]
    assert chosen["timings/predicted_n"] == answer["tokens_predicted"]

    # Continue's llama.cpp provider writes the template itself.
    *chunks, last = tiny.stream("/completion", {"prompt": fim, "n_predict": 12, "top_k": 1})
    assert "".join(chunk["content"] for chunk in chunks) == complete(fim)[0]
    assert last["stop"] and not any(chunk["stop"] for chunk in chunks)
    with openai.OpenAI(base_url=tiny.url + "/v1", api_key="k") as client:
        chunks = client.completions.create(
            model="m", prompt="int a;\nint b", suffix=";\n", temperature=0, stream=True
        )
        assert "".join(chunk.choices[0].text for chunk in chunks).startswith(complete(fim)[0][:-1])


def test_code_that_spells_a_control_token_stays_text(tiny):
    code = 'PREFIX = "<|fim_suffix|>"\n'
    answer = tiny.post("/infill", whole(infill(code, suffix="")))
    assert answer["tokens_evaluated"] == 3 + len(tiny.tokens(code, parse_special=False))


@pytest.mark.parametrize(
    ("output", "settings", "content", "stop_type"),
    [
        ("a = 1<|file_sep|>next.c", {}, "a = 1", "eos"),
        ("a = 1<|fim_pad|>b", {}, "a = 1", "eos"),
        ("a = 1; b", {"stop": [";"]}, "a = 1", "word"),
        ("a\n    b\n\n\t\t\t\tc\n  }\nd", {"n_indent": 4}, "a\n    b\n\n\t\t\t\tc\n  ", "limit"),
        ("a = 1\nb", {"t_max_predict_ms": 1e-6}, "a = 1", "limit"),
        ("a = 1\nb", {"t_max_predict_ms": 1e6}, "a = 1\nb", "eos"),
    ],
)
def test_a_completion_ends(tiny, output, settings, content, stop_type):
    body = whole(infill("x\n", n_predict=128, qwarm_force={"text": output}, **settings))
    answer = tiny.post("/infill", body)
    assert (answer["content"], answer["stop_type"]) == (content, stop_type)
    *chunks, last = tiny.stream("/infill", body)
    assert ("".join(chunk["content"] for chunk in chunks), last["stop_type"]) == (
        content,
        stop_type,
    )


@pytest.mark.threads
def test_typing_stays_warm_beside_an_agent_and_writes_nothing(tmp_path):
    with Server("random:tiny", tmp_path / "cache", "--max-num-seqs", 1) as server:
        files = [("other.c", server.filler(1500, 3))]
        above, suffix = server.filler(3700, 1) + "\n", server.filler(300, 2)
        most = len(server.tokens(suffix)) + 300
        server.post("/infill", infill("", "", "", files, n_predict=0, samplers=[]))
        first = server.post("/infill", infill(above, "", suffix, files))
        assert first["tokens_cached"] >= 1500

        rng, typed = random.Random(1), ""
        agent = {"messages": [user("Go")], "stream": True, "ignore_eos": True}
        for beside_agent in (False, True):
            with server.open("POST", CHAT, agent) if beside_agent else open("/dev/null") as reply:
                assert not beside_agent or next(events(reply))
                for _ in range(12):
                    word = prose(1, rng.random()) + rng.choice(" \n")
                    typed = typed[:-1] if rng.random() < 0.2 else typed + word * rng.choice([1, 9])
                    lines, _, line = typed.rpartition("\n")
                    body = infill(f"{above}{lines}\n", line, suffix, files)
                    answer = server.post("/infill", body)
                    assert answer["timings/prompt_n"] <= most
                status = server.get("/v1/status")
                assert status["num_running"] == beside_agent
                if not beside_agent:
                    assert status["cache"]["written_bytes"] == 0
        assert "preempted" not in server.await_log(r".*id=chatcmpl.*")[0]
        elsewhere = server.post("/infill", infill("int main(void) {\n", "", suffix, files))
        assert elsewhere["tokens_cached"] >= 1500
    with Server("random:tiny", tmp_path / "cache") as server:
        cold = server.post("/infill", body)
        assert (cold["tokens_cached"], cold["content"]) == (0, answer["content"])


def test_a_window_of_lines_mostly_stays_warm_as_it_moves(fresh):
    lines = [prose(4, seed) + "\n" for seed in range(296)]
    answers = [fresh.post("/infill", infill("".join(lines[i : i + 256]))) for i in range(40)]
    assert sum(answer["timings/prompt_n"] > 300 for answer in answers) <= 5
    for count in (255, 257):
        text = "".join(lines[:count])
        answer = fresh.post("/infill", whole(infill(text, suffix="")))
        assert answer["tokens_evaluated"] == 3 + len(fresh.tokens(text))


def test_a_keystroke_that_hangs_up_keeps_its_prefill(fresh):
    body = infill(fresh.filler(200_000, 1), stream=True)
    with fresh.open("POST", "/infill", body):
        await_true(lambda: [j for j in fresh.get("/v1/status")["queue"] if j["computed_tokens"]])
    computed = int(fresh.await_log(r"prefill=(\d+) .*finish=cancelled")[1])
    with fresh.open("POST", "/infill", body | {"prompt": "x"}):
        [job] = await_true(
            lambda: [j for j in fresh.get("/v1/status")["queue"] if j["computed_tokens"]]
        )
    assert job["reused_tokens"] == computed


def test_the_oldest_files_give_way_to_a_small_context(tmp_path):
    with Server("random:tiny", tmp_path, "--ctx-size", 1000) as server:
        files = [(f"{seed}.c", server.filler(400, seed)) for seed in range(4)]
        cut, newest = (
            server.post("/infill", whole(infill("a\n", files=f))) for f in (files, files[2:])
        )
        assert (cut["truncated"], newest["truncated"]) == (True, False)
        assert cut["tokens_cached"] == 0 and newest["tokens_cached"] > 800
        status, answer = server.request("POST", "/infill", infill(server.filler(1000, 1)))
        assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/infill", {}, "'input_prefix' is missing"),
        ("/infill", infill("a", suffix=[1]), "'input_suffix' must be a string"),
        ("/infill", infill("a", input_extra=[{}]), "input_extra[0]: 'text' is missing"),
        ("/infill", infill("a", files=[("a", "")] * 1025), "at most 1024 files"),
        ("/infill", infill("a", response_fields=["content"] * 65), "at most 64 strings"),
        ("/infill", infill("a", grammar="root ::= 'a'"), "'grammar' is not supported"),
        ("/v1/completions", {"prompt": [1, 2], "suffix": "b"}, "'prompt' must be text"),
        ("/v1/completions", {"prompt": "a", "suffix": "b", "echo": True}, "'echo' is not"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_named(tiny, path, body, cause):
    status, answer = tiny.request("POST", path, body)
    assert status == 400 and cause in answer["error"]["message"]


def test_a_model_without_the_tokens_says_so(hybrid, tmp_path):
    with Server(hybrid, tmp_path) as server:
        for path in ("/infill", "/v1/completions", "/api/generate"):
            status, answer = server.request("POST", path, infill("a", "b") | {"suffix": "c"})
            assert status == 400 and "cannot fill in the middle" in str(answer["error"])
        shown = server.post("/api/show", {})
        assert "insert" not in shown["capabilities"] and ".Suffix" not in shown["template"]
