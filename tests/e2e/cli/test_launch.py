"""`qwarm launch`, on stand-ins that report how they were started. tests/agents has real ones."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from harness.server import Server, run

KEY = 'it\'s $(a) "key"'
AGENTS = ["claude", "codex", "opencode", "pi", "qwen"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = "--api-key", KEY, "--ctx-size", 50000, "--served-model-name", 'me/Q "$(x)":4'
    with Server("random:tiny", tmp_path_factory.mktemp("cache"), *flags) as server:
        yield server


@pytest.fixture
def env(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "a home").mkdir()
    for agent in AGENTS:
        report = (
            "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)])); exit(7)"
        )
        (tmp_path / "bin" / agent).write_text(f"#!{sys.executable}\n{report}\n")
        (tmp_path / "bin" / agent).chmod(0o755)
    return {
        "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
        "HOME": str(tmp_path / "a home"),
        "XDG_CACHE_HOME": "",
        "ANTHROPIC_API_KEY": "the user's own",
    }


def launch(server, env, agent, *more):
    return run("launch", agent, "--url", server.url, "--api-key", KEY, *more, env=env)


def settings_of(agent, words, env):
    """The URL, the key and the context, as the agent would read them."""
    if agent == "claude":
        settings = json.loads(Path(words[words.index("--settings") + 1]).read_text())["env"]
        assert settings.items() <= env.items() and "ANTHROPIC_API_KEY" not in env
        context = int(env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"])
        return env["ANTHROPIC_BASE_URL"] + "/v1", env["ANTHROPIC_AUTH_TOKEN"], context
    if agent == "codex":
        config = tomllib.loads("\n".join(word.removeprefix("--config=") for word in words))
        provider = config["model_providers"][config["model_provider"]]
        return provider["base_url"], env[provider["env_key"]], config["model_context_window"]
    if agent == "opencode":
        config = json.loads(env["OPENCODE_CONFIG_CONTENT"])
        name, model = config["model"].split("/")
        options, models = (config["provider"][name][part] for part in ("options", "models"))
        return options["baseURL"], env[options["apiKey"][5:-1]], models[model]["limit"]["context"]
    if agent == "pi":
        extension = Path(words[1]).read_text()
        assert f'id: "{words[3].removeprefix("qwarm/")}"' in extension
        url = extension.split('baseUrl: "')[1].split('"')[0]
        key = env[extension.split("process.env.")[1].split(",")[0]]
        return url, key, int(extension.split("contextWindow: ")[1].split(",")[0])
    defaults = json.loads(Path(env["QWEN_CODE_SYSTEM_DEFAULTS_PATH"]).read_text())
    context = defaults["model"]["generationConfig"]["contextWindowSize"]
    return env["OPENAI_BASE_URL"], env["OPENAI_API_KEY"], context


@pytest.mark.parametrize("agent", AGENTS)
def test_the_agent_gets_the_server_and_print_does_the_same(server, env, agent):
    theirs = ["--print", "a b", "", "'$(x)"]
    script = launch(server, env, agent, "--print", "--", *theirs).stdout
    assert not list(Path(env["HOME"]).iterdir())
    scripted = subprocess.run(["sh"], input=script, env=env, capture_output=True, text=True)
    started = launch(server, env, agent, "--", *theirs)
    for done in (scripted, started):
        assert done.returncode == 7, done.stderr
        words, variables = json.loads(done.stdout)
        assert words[-4:] == theirs and KEY not in "".join(words)
        assert settings_of(agent, words[:-4], variables) == (server.url + "/v1", KEY, 50000)
    for path in Path(env["HOME"]).rglob("*"):
        assert path.is_dir() or (
            path.parent.match(".cache/qwarm/launch") and "$(a)" not in path.read_text()
        )


def test_what_is_missing_is_named(server, env, tmp_path, port):
    absent = launch(server, env | {"PATH": str(tmp_path)}, "pi")
    assert absent.returncode == 1 and "'pi' is not on the PATH" in absent.stderr
    assert "see --api-key" in run("launch", "pi", "--url", server.url, env=env).stderr
    with Server("random:tiny", tmp_path / "cache", "--ctx-size", 4096, "--port", port) as small:
        assert "little room" in launch(small, env, "pi").stderr
    assert "no server answers" in launch(small, env, "pi").stderr


def test_pi_and_opencode_can_switch_thinking_off(server, env):
    words, _ = json.loads(launch(server, env, "pi").stdout)
    pi = re.search(r'thinkingLevelMap: \{off: "(\w+)"\}', Path(words[1]).read_text())[1]
    _, variables = json.loads(launch(server, env, "opencode").stdout)
    config = json.loads(variables["OPENCODE_CONFIG_CONTENT"])
    [(name, model)] = config["provider"]["qwarm"]["models"].items()
    assert "qwen" not in name.lower()
    off, on = (model["variants"][level]["reasoningEffort"] for level in ("none", "high"))
    for effort, ending in [(pi, "</think>\n\n"), (off, "</think>\n\n"), (on, "<think>\n")]:
        body = {"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": effort}
        _, answer = server.request("POST", "/apply-template", body, {"x-api-key": KEY})
        assert answer["prompt"].endswith(ending)
