"""Writes the golden files for the MTP layer and for attention windows, with transformers.

transformers has neither. The first is put together from its decoder layer, norms and rotary
embedding, and the second is a mask on its attention.

pip install torch transformers
PYTHONPATH=tests python tests/reference/make_drafting_golden.py
"""

import json
import tempfile
from pathlib import Path

import torch
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from harness import mtp
from harness.models import VARIANTS, fuse_experts, golden_ids, make_tensors, write_hybrid
from harness.server import ROOT
from harness.windows import WINDOW, prompts

TOP = 8


def load(path, mask):
    def attend(module, query, key, value, _, **rest):
        positions = torch.arange(key.shape[2])
        allowed = mask(positions[:, None], positions[None, :])
        return sdpa_attention_forward(module, query, key, value, allowed[None, None], **rest)

    AttentionInterface.register("masked", attend)
    return AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, attn_implementation="masked"
    )


def guesses(model, tensors, ids):
    body = model.model
    layer = type(body.layers[3])(body.config, 3)
    weights = {k: torch.from_numpy(v) for k, v in fuse_experts(tensors).items()}
    prefix = "mtp.layers.0."
    layer.load_state_dict({k[len(prefix) :]: v for k, v in weights.items() if prefix in k})

    def norm(name, x):
        module = type(body.norm)(x.shape[-1], body.config.rms_norm_eps)
        module.load_state_dict({"weight": weights[f"mtp.{name}.weight"]})
        return module(x)

    hidden = body(torch.tensor([ids[:-1]])).last_hidden_state
    for _ in range(3):
        embedded = norm("pre_fc_norm_embedding", body.embed_tokens(torch.tensor([ids[1:]])))
        x = (
            torch.cat([embedded, norm("pre_fc_norm_hidden", hidden)], -1)
            @ weights["mtp.fc.weight"].T
        )
        rotation = body.rotary_emb(x, torch.arange(x.shape[1]).expand(3, 1, -1))
        out = norm("norm", layer(x, position_embeddings=rotation))[:, -1:]
        best = model.lm_head(out)[0, 0].topk(TOP)
        yield {"ids": best.indices.tolist(), "logits": [round(v, 5) for v in best.values.tolist()]}
        ids, hidden = [*ids, int(best.indices[0])], torch.cat([hidden, out], 1)


def windowed(path, ids, opening):
    model = load(path, lambda q, k: (k <= q) & ((k < opening) | (q - k < WINDOW)))
    logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    return [round(float(logprobs[i, token]), 5) for i, token in enumerate(ids[1:])]


def save(name, golden):
    path = ROOT / "tests" / "data" / "golden" / f"{name}.json"
    path.write_text(json.dumps(golden, separators=(",", ":")) + "\n")


with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
    for name, m in mtp.MODELS.items():
        tensors = mtp.mtp_tensors(m)
        path = mtp.write(Path(scratch, name), m, make_tensors(m), tensors)
        model = load(path, lambda q, k: k <= q)
        save(name, [list(guesses(model, tensors, golden_ids(n))) for n in mtp.LENGTHS])
    path = write_hybrid(Path(scratch, "window"), VARIANTS["released"])
    save("window", [windowed(path, ids, opening) for ids, opening in prompts()])
