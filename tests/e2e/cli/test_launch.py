"""`qwarm launch`, on stand-ins that report how they were started. tests/agents has real ones."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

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
    assert "npm install -g @earendil-works/pi-coding-agent" in absent.stderr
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


def models_for(server, env, *flags):
    """The models that answer each agent's main and background requests."""
    _, variables = json.loads(launch(server, env, "claude", *flags).stdout)
    claude = variables["ANTHROPIC_MODEL"], variables["ANTHROPIC_DEFAULT_HAIKU_MODEL"]
    _, variables = json.loads(launch(server, env, "opencode", *flags).stdout)
    config = json.loads(variables["OPENCODE_CONFIG_CONTENT"])
    opencode = [config[key].removeprefix("qwarm/") for key in ("model", "small_model")]
    assert set(opencode) == set(config["provider"]["qwarm"]["models"])
    config = yaml.safe_load(launch(server, env, "continue", *flags).stdout)
    names = [claude, opencode, [model["model"] for model in config["models"]]]
    [answering] = {tuple(server.chat("Hi", model=n)["model"] for n in pair) for pair in names}
    return answering


def test_background_requests_go_to_the_smallest_model_that_needs_no_swap(env, tmp_path, hybrid):
    big, small = "random:tiny", "random:tiny:1"
    twins = [str(shutil.copytree(hybrid, tmp_path / owner / "same")) for owner in "ab"]
    with Server(big, tmp_path / "cache", small) as server:
        assert models_for(server, env) == (big, small)
        assert models_for(server, env, "--small-model", big) == (big, big)
        assert models_for(server, env, "--model", small) == (small, small)
        assert "does not serve x" in launch(server, env, "pi", "--small-model", "x").stderr
    assert "is not served" not in server.log
    with Server(big, tmp_path / "cache", small, *twins, "--swap") as server:
        assert models_for(server, env) == (big, big)
        assert models_for(server, env, "--small-model", twins[1]) == (big, twins[1])


def test_editors_get_their_settings_printed(server, env):
    cline = dict(re.findall(r"^  (\S.*?)  +(.*)", launch(server, env, "cline").stdout, re.M))
    settings = cline["Base URL"], cline["API Key"], cline["Context Window Size"]
    assert settings == (server.url + "/v1", KEY, "50000")
    chat, autocomplete = yaml.safe_load(launch(server, env, "continue").stdout)["models"]
    assert (chat["apiBase"], chat["apiKey"]) == (server.url + "/v1", KEY)
    assert chat["defaultCompletionOptions"]["contextLength"] == 50000
    assert (autocomplete["apiBase"], autocomplete["roles"]) == (server.url, ["autocomplete"])
    assert not list(Path(env["HOME"]).iterdir())
