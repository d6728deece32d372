"""Embeds sentences with all-MiniLM-L6-v2's trained weights, loaded into stock layers and then fused.

    python examples/minilm_in_stock_layers.py [model name or folder]

With no GPU the kernels run in Triton's interpreter, which takes a minute or two.
"""

import argparse
import copy
import os
import sys
from typing import Any

import torch
from torch import Tensor, nn

import fusedlayers
from fusedlayers_torch import patch_model

SENTENCES = [
    "The ferry was cancelled because of the storm.",
    "High winds kept every boat in the harbour all day, so nobody could cross.",
    "Knead the dough, then let it rise overnight.",
    "Good bread needs time.",
]
STOCK_NAMES = {
    "self_attn.out_proj": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "linear1": "intermediate.dense",
    "linear2": "output.dense",
    "norm2": "output.LayerNorm",
}


def stock_encoder(bert: Any) -> nn.TransformerEncoder:
    config = bert.config
    sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size
    layer = nn.TransformerEncoderLayer(*sizes, 0.0, "gelu", config.layer_norm_eps, batch_first=True)
    encoder = nn.TransformerEncoder(layer, config.num_hidden_layers, enable_nested_tensor=False)
    for target, source in zip(encoder.layers, bert.encoder.layer, strict=True):
        trained, state = source.state_dict(), {}
        for kind in ("weight", "bias"):
            parts = [trained[f"attention.self.{part}.{kind}"] for part in ("query", "key", "value")]
            state[f"self_attn.in_proj_{kind}"] = torch.cat(parts)
            state |= {f"{ours}.{kind}": trained[f"{theirs}.{kind}"] for ours, theirs in STOCK_NAMES.items()}
        target.load_state_dict(state, strict=True)
    return encoder


def pooled(hidden: Tensor, real: Tensor) -> Tensor:
    return nn.functional.normalize((hidden.double() * real[..., None]).sum(1), dim=-1)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    name = parser.parse_args().model
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        os.environ["TRITON_INTERPRET"] = "1"
    from transformers import AutoModel, AutoTokenizer  # after that, because it imports Triton

    device = "cuda" if on_gpu else "cpu"
    bert = AutoModel.from_pretrained(name, dtype=torch.float64).to(device).eval()
    tokens = AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt").to(device)
    real = tokens["attention_mask"].bool()
    original = bert(**tokens).last_hidden_state
    embedded = bert.embeddings(tokens["input_ids"])

    print("Largest error against the original model in float64")
    print(f"{'dtype':<16}{'stock tokens':>14}{'fused tokens':>14}{'stock pooled':>14}{'fused pooled':>14}")
    matches = True
    for dtype in (torch.float32, torch.float16, torch.bfloat16) if on_gpu else (torch.float32,):
        stock = stock_encoder(bert).to(device, dtype)
        fused = copy.deepcopy(stock)
        patch_model(fused)
        with fusedlayers.use_backend("triton"), fusedlayers.trace() as calls:
            outputs = [model(embedded.to(dtype), src_key_padding_mask=~real) for model in (stock, fused)]
        errors = [(out - original)[real].abs().max().item() for out in outputs]
        errors += [(pooled(out, real) - pooled(original, real)).abs().max().item() for out in outputs]
        print(f"{dtype!s:<16}" + "".join(f"{error:>14.2e}" for error in errors))
        matches &= errors[1] <= 2 * errors[0] and errors[3] <= 2 * errors[2]

    print(f"{len(calls)} blocks ran on {', '.join({call.backend for call in calls})}. Nearest sentences:")
    embeddings = pooled(outputs[1], real)
    for sentence, nearest in zip(
        SENTENCES, (embeddings @ embeddings.T).fill_diagonal_(-1).argmax(1), strict=True
    ):
        print(f"  {sentence} -> {SENTENCES[nearest]}")
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())
