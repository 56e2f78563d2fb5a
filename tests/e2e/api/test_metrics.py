"""/metrics and /v1/status, against what clients were told and against Prometheus's own tools."""

import re
import shutil
import subprocess
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from agent import CHAT, MESSAGES, RESPONSES, assistant, calling, force, result, system, tool, user
from harness.server import Server, await_true, run


def scrape(server, headers=None):
    with server.open("GET", "/metrics", None, headers or {}) as response:
        assert response.status == 200
        assert response.headers["Content-Type"].startswith("text/plain; version=0.0.4")
        return response.read().decode()


def samples(server):
    """By name without the prefix, with any label's value after a colon."""
    families = text_string_to_metric_families(scrape(server))
    return {
        ":".join([s.name.removeprefix("qwarm_"), *s.labels.values()]): s.value
        for family in families
        for s in family.samples
    }


def told_by_openai(answer):
    usage = answer["usage"]
    details = usage.get("prompt_tokens_details") or usage["input_tokens_details"]
    return Counter(
        offered=usage.get("prompt_tokens") or usage["input_tokens"],
        reused=details["cached_tokens"],
        generated=usage.get("completion_tokens") or usage["output_tokens"],
    )


@pytest.mark.threads
def test_counters_equal_what_clients_were_told(fresh):
    long = [system(fresh.filler(1500, 1)), user("Hi")]
    answers = [fresh.chat(long), fresh.chat(long), fresh.chat("Another")]
    answers.append(fresh.chat([long[0], user("Bye")]))
    answers.append(fresh.chat([long[0], user("Bye"), assistant("No"), user("Yes")]))
    answers.append(fresh.post("/v1/completions", {"prompt": ["a b", "c d"], "max_tokens": 3}))
    answers.append(fresh.post(RESPONSES, {"input": "Third", "max_output_tokens": 5}))
    told = sum(map(told_by_openai, answers), Counter())
    body = {"system": long[0]["content"], "messages": [user("Hm")], "max_tokens": 4}
    last = fresh.post(MESSAGES, body)
    usage = last["usage"]
    assert "HIT" in fresh.line_of(last)
    read = usage["cache_read_input_tokens"]
    told.update(offered=usage["input_tokens"] + read, reused=read, generated=usage["output_tokens"])
    assert fresh.request("POST", CHAT, {"messages": []})[0] == 400

    m = samples(fresh)
    reused = m["prompt_tokens_reused_total:memory"], m["prompt_tokens_reused_total:disk"]
    assert min(reused) > 1500
    assert m["prompt_tokens_offered_total"] == told["offered"]
    assert sum(reused) == told["reused"]
    assert m["prompt_tokens_computed_total"] == told["offered"] - told["reused"]
    assert m["generated_tokens_total"] == told["generated"]
    assert m["ttft_seconds_count"] == 9
    assert m["decoded_tokens_total"] == told["generated"] - 9
    assert [m[f"prefill_kind_total:{k}"] for k in ("cold", "extend", "exact")] == [5, 3, 1]
    assert [m[f"kv_restore_total:{r}"] for r in ("hit", "miss")] == [4, 5]
    points = Counter(re.findall(r"from=(?:disk:)?\w+", fresh.log))
    assert points["from=disk:system"] == m["disk_hits_total:system"] == 2
    assert points["from=undo"] == m["memory_hits_total:undo"] == 2

    totals = fresh.get("/v1/status")["totals"]
    assert {name: totals[f"{name}_tokens"] for name in told} == told
    assert totals["hit_rate"] == pytest.approx(4 / 9, abs=1e-5)
    recent = fresh.get("/v1/requests")["data"]
    assert [r["id"] for r in recent[:-6:-1]] == [a["id"] for a in answers[:5]]
    assert sum(r["reused_tokens"] for r in recent) == told["reused"]


def test_speeds_count_only_their_own_phase(fresh):
    prompt = fresh.filler(3000, 2)
    cold, warm = (fresh.chat(prompt, max_tokens=20, ignore_eos=True)["timings"] for _ in range(2))
    m = samples(fresh)
    assert warm["cache_n"] > 3000 and warm["prompt_n"] < 32
    assert m["prefill_tokens_per_second_count"] == 1
    assert m["prefill_tokens_per_second_sum"] == pytest.approx(
        cold["prompt_n"] / cold["prompt_ms"] * 1000, rel=1e-3
    )
    assert m["decode_tokens_per_second_sum"] == pytest.approx(
        sum(19 / t["predicted_ms"] * 1000 for t in (cold, warm)), rel=1e-2
    )


def test_work_ahead_has_its_own_counter(fresh):
    loop = [user("Go"), calling("a", "Long thoughts.", path="x"), result("a", "text")]
    answer = fresh.chat(loop, tools=[tool()], **force("Done."))
    ahead = int(fresh.await_log(r"AHEAD cached=\d+ prefill=(\d+)")[1])
    m = samples(fresh)
    assert m["prompt_tokens_ahead_total"] == ahead
    assert m["prompt_tokens_computed_total"] == answer["usage"]["prompt_tokens"]


@pytest.mark.threads
def test_the_queue_shows_a_prefill_under_way_and_a_cancel_is_counted(fresh):
    body = {"messages": [user(fresh.filler(200000, 3))], "stream": True}
    with fresh.open("POST", CHAT, body) as response:
        [job] = await_true(
            lambda: [j for j in fresh.get("/v1/status")["queue"] if j["computed_tokens"]]
        )
        assert job["id"] == response.headers["X-Request-Id"]
        assert job["phase"] == "prefill" and job["computed_tokens"] < job["prompt_tokens"]
        assert samples(fresh)["requests_running"] == 1
    computed = int(fresh.await_log(r"prefill=(\d+) .*finish=cancelled")[1])
    m = samples(fresh)
    assert m["requests_total:cancelled"] == 1 and m["ttft_seconds_count"] == 0
    assert m["prompt_tokens_computed_total"] == computed


@pytest.mark.parametrize("cleared_by", ["route", "command"])
def test_a_clear_erases_the_excerpts_of_ended_and_running_requests(fresh, cleared_by):
    def history(word):
        return [user(f"The password is {word}."), assistant("Noted."), user("Go on.")]

    def excerpts():
        return [
            r["divergence"]["got"] for r in fresh.get("/v1/requests")["data"] if "divergence" in r
        ]

    fresh.chat(history("apple"))
    fresh.chat(history("melon"))
    assert "melon" in excerpts()[0]
    endless = {"messages": history("grape"), "stream": True, "ignore_eos": True}
    with fresh.open("POST", CHAT, endless):
        await_true(lambda: [j for j in fresh.get("/v1/status")["queue"] if j["phase"] == "decode"])
        epoch = fresh.get("/v1/status")["cache"]["epoch"]
        if cleared_by == "route":
            fresh.post("/v1/cache/clear")
        else:
            assert run("cache", "clear", "--cache-dir", fresh.cache).returncode == 0
    await_true(lambda: len(fresh.get("/v1/requests")["data"]) == 3)
    assert excerpts() == []
    assert fresh.get("/v1/status")["cache"]["epoch"] > epoch
    fresh.chat(history("lemon"))
    fresh.chat(history("peach"))
    assert "peach" in excerpts()[0]
    assert not re.search("apple|melon|grape", str(fresh.get("/v1/requests")))


def test_only_the_latest_requests_are_kept(fresh):
    ids = [fresh.chat("Hi", max_tokens=1)["id"] for _ in range(105)]
    assert [r["id"] for r in fresh.get("/v1/requests")["data"]] == ids[:4:-1]


@pytest.mark.skipif(not shutil.which("promtool"), reason="there is no promtool")
def test_promtool_accepts_the_page_under_qmlx_names_and_behind_the_key(tmp_path):
    key = {"x-api-key": "k"}
    with Server("random:tiny", tmp_path, "--metrics-prefix", "qmlx", "--api-key", "k") as server:
        assert server.request("GET", "/metrics")[0] == 401
        assert server.request("GET", "/v1/requests")[0] == 401
        pages = [scrape(server, key)]
        server.request("POST", CHAT, {"messages": [user("Hi")], "max_tokens": 4}, key)
        pages.append(scrape(server, key))
    for page in pages:
        subprocess.run(["promtool", "check", "metrics"], input=page, text=True, check=True)
    assert "qwarm" not in pages[1]
    assert 'qmlx_kv_restore_total{result="miss"} 1\n' in pages[1]
    assert 'qmlx_ttft_seconds_bucket{le="+Inf"} 1\n' in pages[1]
    refused = run("serve", "random:tiny", "--metrics-prefix", "my-box")
    assert refused.returncode == 1 and "--metrics-prefix: 'my-box'" in refused.stderr
