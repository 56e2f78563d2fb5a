"""The vision tower from each kind of file, against transformers."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from agent import cached, force, user
from harness.gguf_files import hybrid_gguf
from harness.models import Packed, rounded
from harness.quantized import to_affine
from harness.scores import golden
from harness.server import Server, run
from harness.vision import (
    CASES,
    HEADS,
    MODEL,
    REPLY,
    case_errors,
    case_message,
    text_tensors,
    tower_tensors,
    vision_tokenizer,
    write_mmproj,
    write_seeing_model,
)

EXACT = ("--quantize", "none", "--allow-forced-output")
# Keys and values are binary16. Wrong rotary sections move the result by more than 0.1.
TOLERANCE = 0.02
AREAS = {"image_min_pixels": 16 * 1024, "image_max_pixels": 96 * 1024}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return write_seeing_model(tmp_path_factory.mktemp("seeing"))


def worst(server, name="several"):
    return case_errors(server, name, golden("vision")[name]).max()


def prompt_of(server):
    return server.post("/apply-template", {"messages": [case_message("enlarged")]})["prompt"]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_log_probabilities_agree_with_transformers(seeing, tmp_path, backend):
    with Server(seeing, tmp_path, *EXACT, "--backend", backend) as server:
        server.chat("Text needs no tower.")
        assert "vision tower" not in server.log
        for name in CASES if backend == "cpu" else ["enlarged"]:
            assert worst(server, name) < TOLERANCE, name
        assert server.log.count("loaded the vision tower") == 1


def test_the_default_precision_stays_close(seeing, tmp_path):
    with Server(seeing, tmp_path, "--allow-forced-output") as server:
        errors = [case_errors(server, name, golden("vision")[name]) for name in CASES]
    assert np.mean(errors) < 0.15


def test_mlx_layout_with_a_quantised_matrix(tmp_path):
    tower = tower_tensors()
    patches = tower["patch_embed.proj.weight"]
    tower["patch_embed.proj.weight"] = np.ascontiguousarray(patches.transpose(0, 2, 3, 4, 1))
    words, scales, _ = to_affine(tower["merger.linear_fc1.weight"], 64, 8)
    # With these, every decoded value is exact in the files' bf16.
    scales = np.copysign(2 ** np.floor(np.log2(np.abs(scales))), scales)
    offsets = -128 * scales
    packed = {"weight": Packed("U32", words), "scales": scales, "biases": offsets}
    tower |= {f"merger.linear_fc1.{name}": tensor for name, tensor in packed.items()}
    plain = tower_tensors()
    decoded = mx.dequantize(*map(mx.array, (words, scales, offsets)), group_size=64, bits=8)
    plain["merger.linear_fc1.weight"] = np.array(decoded)
    mlx_folder = write_seeing_model(tmp_path / "mlx", tower, "vision_tower.")
    errors = []
    for folder in (mlx_folder, write_seeing_model(tmp_path / "plain", plain)):
        with Server(folder, folder / "cache", *EXACT) as server:
            errors.append(case_errors(server, "several", golden("vision")["several"]))
    assert np.abs(errors[0] - errors[1]).max() < TOLERANCE / 10


def write_gguf(path):
    file = hybrid_gguf(MODEL)
    file.set_tokenizer(vision_tokenizer(), "qwen35")
    norm = text_tensors()["layers.3.self_attn.q_norm.weight"]
    file.tensors["blk.3.attn_q_norm.weight"] = rounded(norm, "BF16") + 1
    return file.write(path)


def test_gguf_takes_the_mmproj_that_is_its_own(tmp_path):
    model = write_gguf(tmp_path / "Q8_0" / "Small-3B-Q8_0.gguf")
    other = write_mmproj(tmp_path / "mmproj-Large-9B-BF16.gguf", tower_tensors(1), HEADS, **AREAS)
    with Server(model, tmp_path / "cache", *EXACT) as server:
        assert "you cannot see images" in prompt_of(server)
        server.await_log("there is no mmproj file for the model")
    write_mmproj(tmp_path / "mmproj-F16.gguf", tower_tensors(), HEADS, **AREAS)
    with Server(model, tmp_path / "cache", *EXACT) as server:
        assert worst(server) < TOLERANCE
    write_mmproj(tmp_path / "Small-3B.mmproj-Q8_0.gguf", tower_tensors(), HEADS, Type.Q8_0, **AREAS)
    with Server(model, tmp_path / "cache", *EXACT) as server:
        assert "Small-3B.mmproj-Q8_0.gguf for images" in server.log
        assert worst(server) < 5 * TOLERANCE
    with Server(model, tmp_path / "cache", *EXACT, "--mmproj", other) as server:
        assert worst(server) > 25 * TOLERANCE
    wide = write_mmproj(tmp_path / "wide.gguf", tower_tensors(), HEADS, projection_dim=256)
    refused = run("serve", model, "--mmproj", wide, "--port", 0, "--cache-dir", tmp_path / "cache")
    assert refused.returncode == 1
    assert "is for a model of width 256, and this model's is 128" in refused.stderr


def test_another_tower_shares_the_text_and_nothing_after_an_image(seeing, tmp_path):
    retrained = write_seeing_model(tmp_path / "retrained", tower_tensors(1))
    with Server(seeing, tmp_path / "cache", *EXACT) as server:
        opening = {"role": "system", "content": server.filler(600, 1)}
        chat = [opening, case_message("as it is")]
        server.chat(chat, **force(REPLY))
        before_image = server.chat([opening, user("")])["usage"]["prompt_tokens"]
    with Server(retrained, tmp_path / "cache", *EXACT) as server:
        assert 600 <= cached(server.chat(chat)) < before_image


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"depth": 3}, "blocks.2.norm1.weight' is missing"),
        ({"deepstack_visual_indexes": [1]}, "DeepStack"),
        ({"patch_size": 14}, "patch_size"),
        ({"num_heads": 5}, "5 heads in a width of 144"),
    ],
)
def test_a_tower_that_cannot_run_leaves_text_working(seeing, tmp_path, change, cause):
    folder = shutil.copytree(seeing, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"] |= change
    (folder / "config.json").write_text(json.dumps(config))
    with Server(folder, tmp_path / "cache") as server:
        server.await_log(f"serving without images: .*{cause}")
        assert "you cannot see images" in prompt_of(server)
        server.chat([case_message("enlarged")])


def test_a_tower_with_nan_fails_one_request(tmp_path):
    tower = tower_tensors()
    tower["blocks.1.attn.proj.weight"][3, 3] = np.nan
    with Server(write_seeing_model(tmp_path / "model", tower), tmp_path / "cache") as server:
        body = {"messages": [case_message("enlarged")], "max_tokens": 1}
        status, answer = server.request("POST", "/v1/chat/completions", body)
        assert status == 500 and "holds NaN" in answer["error"]["message"]
        server.post("/v1/chat/completions", body)
        server.await_log("note in place of an image: .*holds NaN")
