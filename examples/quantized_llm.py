"""Convert a pretrained language model, and see what each weight format does to it. Needs transformers."""

import argparse
import copy
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import estoc

FORMATS = ["int8_row", "fp8", "fp8_row", "fp8_block", "mxfp8", "mxfp6", "nvfp4", "mxfp4"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2", help="a name on the hub, or a folder")
parser.add_argument("--formats", nargs="*", default=FORMATS)
parser.add_argument("--text", type=Path, help="by default, prose from Python's language reference")
parser.add_argument("--tokens", type=int, default=1024)
arguments = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
text = (
    arguments.text.read_text("utf-8-sig")
    if arguments.text
    else " ".join((topics["objects"] + topics["naming"]).split())
)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=arguments.tokens).input_ids.to(
    device
)
stock = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)


@torch.no_grad()
def predict(model: torch.nn.Module) -> torch.Tensor:
    return model(tokens).logits[0, :-1].float()


estoc.nn.register_attention()
expected = predict(stock)
print(f"{'weights':10} {'perplexity':>10} {'KL':>8} {'largest change of a logit':>26}")
for weights in ["stock", "dense", *arguments.formats]:
    logits = expected
    if weights != "stock":
        model = estoc.convert(copy.deepcopy(stock), weights=None if weights == "dense" else weights)
        model.set_attn_implementation("estoc")
        logits = predict(model)
    perplexity = torch.nn.functional.cross_entropy(logits, tokens[0, 1:]).exp()
    divergence = (expected.softmax(1) * (expected.log_softmax(1) - logits.log_softmax(1))).sum(1).mean()
    print(f"{weights:10} {perplexity:10.2f} {divergence.abs():8.4f} {(logits - expected).abs().max():26.4f}")
