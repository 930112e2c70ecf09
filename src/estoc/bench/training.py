"""The suites for a training step of a transformers model, converted and stock. They need transformers."""

import copy
import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import estoc
from estoc.bench.harness import OURS, Outcome, Suite, WholeCase
from estoc.errors import UnsupportedError

_PEER = "stock"
_WARM_UP = 5  # steps that are not timed
_LOSS_GAP = 0.02


@dataclass(frozen=True)
class Job:
    config: dict[str, Any]
    batch: int
    length: int
    steps: int = 50


# Llama 3.2 1B, and GPT-2 without the dropout that would make two runs differ.
LLAMA = Job(
    {
        "model_type": "llama",
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": True,
    },
    batch=1,
    length=4096,
)
GPT2 = Job({"model_type": "gpt2", "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}, batch=8, length=1024)


def _models(config: dict[str, Any], device: str) -> dict[str, Any]:
    try:
        import transformers
    except ImportError:
        raise UnsupportedError("the training suites need transformers", "pip install transformers") from None
    estoc.nn.register_attention()
    with torch.device(device):
        settings = transformers.AutoConfig.for_model(**config, use_cache=False)
        stock = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).train()
    ours = estoc.convert(copy.deepcopy(stock))
    ours.set_attn_implementation("estoc")
    return {OURS: ours, _PEER: stock}


def _stepper(model: Any) -> Callable[[Tensor], float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step(tokens: Tensor) -> float:
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()  # which waits for the whole step

    return step


def race(job: Job, device: str) -> Outcome:
    """The two take turns on the same batches, and each step is timed by the clock, host work included."""
    models = _models(job.config, device)
    steppers = {name: _stepper(model) for name, model in models.items()}
    # Words with Zipf's frequencies give the models something to learn.
    odds = 1 / torch.arange(1, 1 + models[OURS].config.vocab_size, device=device)
    batches = torch.multinomial(odds, job.steps * job.batch * job.length, True).view(job.steps, job.batch, -1)
    losses: dict[str, list[float]] = {name: [] for name in models}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for index, tokens in enumerate(batches):
        for name in list(models)[:: -1 if index % 2 else 1]:
            start = time.perf_counter()
            losses[name].append(steppers[name](tokens))
            seconds[name].append(time.perf_counter() - start)
    ours, theirs = torch.tensor(losses[OURS]), torch.tensor(losses[_PEER])
    gap = float((ours / theirs - 1).abs().max())
    note = f"loss {ours[0]:.3f} to {ours[-1]:.3f}, stock to {theirs[-1]:.3f}; at most {gap:.2%} apart"
    times = {name: 1e6 * statistics.median(laps[_WARM_UP:]) for name, laps in seconds.items()}
    return Outcome(times, gap < _LOSS_GAP, note)


def _rehearse(job: Job) -> None:
    model = _models({**job.config, "num_hidden_layers": 1}, "meta")[OURS]
    tokens = torch.zeros(job.batch, job.length, dtype=torch.int64, device="meta")
    # With a cache, transformers does not look in the positions for packed sequences.
    model(tokens, labels=tokens, use_cache=True).loss.backward()


def case(job: Job) -> WholeCase:
    label = f"{job.batch}x{job.length} tokens"
    return WholeCase(label, lambda rounds: race(job, "cuda"), functools.partial(_rehearse, job))


SUITES: dict[str, Suite] = {
    "train-llama": lambda seed, count: [case(LLAMA)],
    "train-gpt2": lambda seed, count: [case(GPT2)],
}
