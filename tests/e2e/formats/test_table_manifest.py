"""An n-gram table in the files that mlx-vlm's 'ple_storage' names."""

import json
import os
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from agent import cached, user
from harness import qwen4
from harness.models import Packed
from harness.qwen4 import MANIFEST, RECORDS, SMALL, TABLE
from harness.scores import prompt_logprobs
from harness.server import Server, run

STORAGE = {"manifest": MANIFEST}


def scores(model, tmp_path):
    with Server(model, tmp_path / "cache", "--disable-prefix-cache") as server:
        return np.array(prompt_logprobs(server, qwen4.prompt_ids(45)), "f8")


def assert_same_bits(got, want):
    assert np.isfinite(want).all() and (got == want).all()


def refusal(model):
    done = run("serve", model, "--port", 0)
    assert done.returncode == 1
    return done.stderr


@pytest.mark.parametrize(("width", "bits", "group"), [(160, 4, 32), (128, 3, 64)])
def test_both_layouts_give_the_bits_of_a_table_among_the_weights(width, bits, group, tmp_path):
    m = replace(SMALL, width=width)
    parts = qwen4.affine_table(m, bits, group)
    want = scores(qwen4.write_with_table(tmp_path / "a", m, qwen4.table_shards(parts)), tmp_path)
    left_over = qwen4.table_shards(qwen4.affine_table(m, 2, 32))[:3]
    folder = qwen4.write_with_table(tmp_path / "b", m, left_over, ple_storage=STORAGE)
    for interleaved in (False, True):
        qwen4.write_manifest(folder, m, parts, interleaved)
        assert_same_bits(scores(folder, tmp_path), want)


def test_an_nvfp4_table_has_the_values_that_mlx_decodes(tmp_path):
    m = replace(SMALL, width=160)
    values = qwen4.tensors_of(m)
    words, scales = mx.quantize(mx.array(values[TABLE]), mode="nvfp4")
    values[TABLE] = np.array(mx.dequantize(words, scales, mode="nvfp4", dtype=mx.float32))
    want = scores(qwen4.write(tmp_path / "a", m, qwen4.as_released(values)), tmp_path)
    parts = {"weight": Packed("U32", np.array(words)), "scales": Packed("U8", np.array(scales))}
    folder = qwen4.write_with_table(tmp_path / "b", m, [], ple_storage=STORAGE)
    for interleaved in (False, True):
        qwen4.write_manifest(folder, m, parts, interleaved)
        assert_same_bits(scores(folder, tmp_path), want)
    parts["scales"].values[:, -1] = 0x7F
    qwen4.write_manifest(folder, m, parts, interleaved=True)
    with Server(folder, tmp_path / "cache") as server:
        status, answer = server.request("POST", "/v1/completions", {"prompt": "a"})[:2]
        assert status == 500 and "holds NaN or infinity" in json.dumps(answer)


@pytest.mark.parametrize("name", ["table-1.safetensors", RECORDS])
def test_the_tables_files_are_hashed_and_watched(name, tmp_path):
    folder = tmp_path / "model"
    qwen4.write_with_manifest(folder, interleaved=name == RECORDS)
    body = {"messages": [user("one two three " * 30)], "max_tokens": 2}
    with Server(folder, tmp_path / "cache") as server:
        server.chat(body["messages"])
        server.restart()
        assert cached(server.chat(body["messages"])) > 0
        with (folder / name).open("r+b") as file:
            last = (folder / name).stat().st_size - 2
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, last)[0] ^ 1]), last)
        status, answer = server.request("POST", "/v1/chat/completions", body)[:2]
        assert status == 500 and f"{name} has changed" in json.dumps(answer)
        server.restart()
        assert cached(server.chat(body["messages"])) == 0


def test_files_are_found_only_inside_the_models_folder(tmp_path):
    folder = tmp_path / "model"
    manifest = qwen4.write_with_manifest(folder, interleaved=False)
    want = scores(folder, tmp_path)
    (tmp_path / "source").mkdir()
    for path in list(folder.glob("table-*")):
        path.rename(tmp_path / "source" / path.name)
    for root in ("../source", "a/../../source", str(tmp_path / "source")):
        (folder / MANIFEST).write_text(json.dumps(manifest | {"source_root": root}))
        assert "'source_root' is outside the model's folder, so link" in refusal(folder)
    for path in (tmp_path / "source").iterdir():
        os.link(path, folder / path.name)
    assert_same_bits(scores(folder, tmp_path), want)
    qwen4.write_with_table(folder, SMALL, [], ple_storage={"manifest": "./inner/table.json"})
    (folder / "inner").mkdir()
    (folder / "inner" / "table.json").write_text(json.dumps(manifest | {"source_root": ".."}))
    assert_same_bits(scores(folder, tmp_path), want)


def test_bad_settings_are_refused_by_name(tmp_path):
    folder = tmp_path / "model"
    qwen4.write_with_manifest(folder, interleaved=True)
    os.link(folder / MANIFEST, tmp_path / MANIFEST)
    outside = [{"manifest": path} for path in (f"../{MANIFEST}", str(tmp_path / MANIFEST))]
    cases = [(bad, "names no 'manifest' inside") for bad in (*outside, {"url": "a"}, MANIFEST)]
    for storage, message in [*cases, ({"manifest": "absent.json"}, "absent.json")]:
        config = qwen4.config_of(SMALL, ple_storage=storage)
        (folder / "config.json").write_text(json.dumps(config))
        assert message in refusal(folder)


def test_bad_manifests_are_refused_by_name(tmp_path):
    ranges = qwen4.write_with_manifest(tmp_path, interleaved=False)
    records = qwen4.write_with_manifest(tmp_path, interleaved=True)
    first, second = ranges["shards"][:2]
    weight = first["weight"]

    def quantized(**changes):
        return ranges | {"quantization": ranges["quantization"] | changes}

    def with_shard(**changes):
        return ranges | {"shards": [first | changes, *ranges["shards"][1:]]}

    for manifest, message in [
        ([], "expected a JSON object"),
        (ranges | {"version": 3}, "'version' is 3"),
        (ranges | {"layout": "columns"}, "unsupported 'layout' 'columns'"),
        (ranges | {"row_width": 64}, "'row_width' is 64, and config.json implies 32"),
        (quantized(mode="mxfp4"), "unsupported quantisation 'mxfp4'"),
        (quantized(bits=1), "'affine' with 1 bits"),
        (quantized(group_size=64), "rows of 32 do not divide into groups of 64"),
        (quantized(bits=8), "has no n-gram 'weight' of type U32 and shape [256,8]"),
        (ranges | {"shards": []}, "'shards' must list"),
        (ranges | {"shards": [second, first]}, "shard 0: 'row_start' is 256"),
        (ranges | {"shards": [first]}, "its heads do not fit"),
        (with_shard(biases=None), "'biases' is missing"),
        (with_shard(biases=first["scales"]), "has no n-gram 'biases'"),
        (with_shard(weight=weight | {"offset": weight["offset"] + 4}), "has no n-gram 'weight'"),
        (with_shard(weight=weight | {"file": "../a"}), "'file' must be a plain file name"),
        (with_shard(weight=weight | {"file": RECORDS}), "not a safetensors file"),
        (records | {"data_file": str(tmp_path / RECORDS)}, "'data_file' must be a plain file name"),
        (records | {"data_file": ".."}, "'data_file' must be a plain file name"),
        (records | {"data_file": "absent"}, "absent: the file is missing"),
        (records | {"row_stride": 24}, "'row_stride' is 24, and a row takes 20 bytes"),
        (records | {"row_count": 5000}, "and its rows take 100000"),
    ]:
        (tmp_path / MANIFEST).write_text(json.dumps(manifest))
        assert message in refusal(tmp_path)
