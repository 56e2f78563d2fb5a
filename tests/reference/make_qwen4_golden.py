"""Writes tests/data/golden/qwen4.json from transformers.

Its top-k leaves ties unordered, so it is given the stable order that qwarm uses. It has no MTP
layer: that is put together from its parts, with one norm over all streams as in vLLM.

pip install torch torchvision transformers accelerate gguf pillow
PYTHONPATH=tests python tests/reference/make_qwen4_golden.py
"""

import json
import tempfile
from functools import partial
from pathlib import Path

import torch
from make_vision_golden import score_case
from scorers import log_softmax, score
from transformers import AutoModelForCausalLM, Qwen2VLImageProcessor
from transformers.models.qwen4 import modeling_qwen4
from transformers.models.qwen4_exp import modeling_qwen4_exp as exp
from transformers.models.qwen4_moe import modeling_qwen4_moe

from harness import qwen4
from harness.formats import YARN
from harness.models import fuse_experts, golden_ids, small_tokenizer
from harness.server import ROOT
from harness.vision import CASES, PROCESSOR

DECODED = 12
USABLE = small_tokenizer().get_vocab_size()

# qwarm rounds keys to binary16, which can swap two blocks whose scores are closer than this.
MARGIN = 1e-3
margins = []


def select_in_order(scores, budget, select=exp.select_topk_indices):
    """Also notes by what share the last chosen block beats the next. Ties at 0 are exact."""
    if scores.shape[-1] > budget:
        best = scores.sort(descending=True).values
        last, following = best[..., budget - 1], best[..., budget]
        margins.extend(((last - following) / best[..., 0])[(last > 0) & (following >= 0)].tolist())
    return select(scores, budget, deterministic=True)


for module in (modeling_qwen4, modeling_qwen4_moe, exp):
    module.select_topk_indices = select_in_order


def decode(model, ids):
    """Greedily, from the cache."""
    tokens, logprobs, cache = [], [], None
    for _ in range(DECODED):
        out = model(torch.tensor([tokens[-1:] or ids]), cache=cache, use_cache=True)
        row, cache = log_softmax(out.logits[0, -1].numpy()), out.cache
        tokens.append(int(row[:USABLE].argmax()))
        logprobs.append(round(float(row[tokens[-1]]), 4))
    return {"ids": tokens, "logprobs": logprobs}


def guesses(model, ids):
    body, m = model.model, qwen4.SHORT
    weights = {k: torch.from_numpy(v) for k, v in fuse_experts(qwen4.mtp_tensors(m)).items()}

    def loaded(module, prefix):
        module.load_state_dict({k[len(prefix) :]: v for k, v in weights.items() if prefix in k})
        return module

    def norm(name, x):
        return loaded(exp.Qwen4ExpTextRMSNorm(x.shape[-1]), f"mtp.pre_fc_norm_{name}.")(x)

    layer = loaded(exp.Qwen4ExpTextDecoderLayer(body.config, 3), "mtp.layers.0.")
    gate = exp.Qwen4ExpTextGatedResidual(body.config, use_combine=False)
    loaded(gate, "mtp.hyper_connection_mixer.")
    outputs = []
    hook = body.layers[-1].register_forward_hook(lambda _, __, out: outputs.append(out))
    body(torch.tensor([ids[:-1]]))
    hook.remove()
    streams = outputs[0]
    for _ in range(3):
        embedded = norm("embedding", body.embed_tokens(torch.tensor([ids[1:]])))
        x = norm("hidden", streams).unflatten(-1, (4, -1)) @ weights["mtp.fc_hidden.weight"].T
        x = (x + (embedded @ weights["mtp.fc_embedding.weight"].T)[..., None, :]).flatten(-2)
        rotation = body.rotary_emb(x, torch.arange(x.shape[1]).expand(3, 1, -1))
        mask = exp.create_compression_mask(
            config=body.config, inputs_embeds=embedded, attention_mask=None, cache=None
        )
        out = layer(x, position_embeddings=rotation, attention_mask=mask)[:, -1:]
        best = model.lm_head(gate(out))[0, 0].topk(8)
        yield {"ids": best.indices.tolist(), "logits": [round(v, 5) for v in best.values.tolist()]}
        ids, streams = [*ids, int(best.indices[0])], torch.cat([streams, out], 1)


def scored(folder, count):
    """A short prompt is chosen to have no near tie. A long one always has some."""
    model, seed = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), 0
    while count < 1000:
        margins.clear()
        model(torch.tensor([qwen4.prompt_ids(count, seed)]))
        if min(margins) > MARGIN:
            break
        seed += 1
    scores = score("transformers", folder, qwen4.prompt_ids(count, seed), USABLE)
    del scores["ids"]
    return scores | {"seed": seed}


def main(scratch):
    golden = {}
    for name, m in qwen4.MODELS.items():
        golden[name] = scored(qwen4.write(scratch / name, m), qwen4.LENGTHS[name])
    rope = qwen4.config_of(qwen4.SHORT)["text_config"]["rope_parameters"] | YARN
    golden["yarn"] = scored(qwen4.write(scratch / "yarn", qwen4.SHORT, rope_parameters=rope), 80)
    load = partial(AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    golden["decoded"] = decode(load(scratch / "long"), qwen4.prompt_ids(qwen4.LENGTHS["long"]))
    model = load(scratch / "short")
    derived = exp._build_layer_multipliers(model.config.vocab_size, 3, 0, model.config.seed)
    assert derived.tolist() == qwen4.MULTIPLIERS, derived.tolist()
    golden["guesses"] = [list(guesses(model, golden_ids(n))) for n in qwen4.GUESS_LENGTHS]
    seeing = exp.Qwen4ExpForConditionalGeneration.from_pretrained(
        qwen4.write_seeing(scratch / "seeing"), dtype=torch.float32
    )
    golden["images"] = score_case(seeing, Qwen2VLImageProcessor(**PROCESSOR), CASES["as it is"])
    path = ROOT / "tests" / "data" / "golden" / "qwen4.json"
    path.write_text(json.dumps(golden, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
