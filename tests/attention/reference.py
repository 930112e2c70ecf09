"""Attention by its definition, and the rule that results are held to."""

import math
from itertools import pairwise

import torch

import estoc

DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")


def spans(q, k, q_starts=None, k_starts=None, k_lengths=None, page_table=None):
    """For each sequence: q's batch entry and rows, and k's batch entry and positions."""
    queries = [(0, range(*pair)) for pair in pairwise(q_starts.tolist())] if q_starts is not None else None
    for index, (entry, rows) in enumerate(queries or [(b, range(q.shape[1])) for b in range(len(q))]):
        first = 0 if k_starts is None else int(k_starts[index])
        if k_lengths is not None:
            end = first + int(k_lengths[index])
        else:
            end = k.shape[1] if k_starts is None else int(k_starts[index + 1])
        yield entry, rows, index if k_starts is None or page_table is not None else 0, range(first, end)


def dropout_factors(shape, dropout, seed):
    """Read off the CPU path: with equal scores and one-hot values, the output is the pattern."""
    batch, heads, queries, keys = shape
    q, k = torch.zeros(batch, queries, heads, 1), torch.zeros(batch, keys, heads, 1)
    v = torch.eye(keys)[None, :, None].expand(batch, keys, heads, keys)
    with estoc.runtime.executor.using("none", None):
        out = estoc.attention(q, k, v, dropout=dropout, seed=seed.cpu())
    return (out != 0).transpose(1, 2).double() / (1 - dropout)


def attention(
    q, k, v, *, causal=False, window=None, align="bottom_right", bias=None, mask=None, scale=None,
    softcap=None, sinks=None, dropout=0.0, seed=None, trace=None, **indices,
):  # fmt: skip
    """Plain PyTorch in the inputs' own type. Returns the output and the log-sum-exp.

    A list as `trace` is given each sequence's queries and keys, and its weights before and after dropout.
    """
    if indices.get("page_table") is not None:
        k, v = (each[indices["page_table"].long().clamp(0, len(each) - 1)].flatten(1, 2) for each in (k, v))
    shape = (len(q), q.shape[2], q.shape[1], k.shape[1])
    k, v = (each.repeat_interleave(q.shape[2] // each.shape[2], 2) for each in (k, v))
    factors = dropout_factors(shape, dropout, seed).to(q) if dropout else None
    sinks = q.new_full([shape[1]], -math.inf) if sinks is None else sinks.to(q.dtype)
    out, lse = q.new_zeros(*q.shape[:3], v.shape[3]), sinks[:, None].expand(shape[:3]).clone()
    left, right = (math.inf if side is None else side for side in window or (None, None))
    for entry, rows, k_entry, keys in spans(q, k, **indices):
        down, across = slice(rows.start, rows.stop), slice(keys.start, keys.stop)
        scores = torch.einsum("ihd,jhd->hij", q[entry, down], k[k_entry, across])
        scores = scores * (q.shape[3] ** -0.5 if scale is None else scale)
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        if bias is not None:
            scores = (scores + bias.expand(shape)[entry, :, down, across]).to(q.dtype)
        i, j = torch.arange(len(rows), device=q.device)[:, None], torch.arange(len(keys), device=q.device)
        position = i + (len(keys) - len(rows) if align == "bottom_right" else 0)
        visible = (j >= position - left) & (j <= position + (0 if causal else right))
        if mask is not None:
            visible = visible & mask.expand(shape)[entry, :, down, across]
        scores = scores.masked_fill(~visible, -math.inf)
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(rows), 1)], 2)
        empty = (scores == -math.inf).all(2, keepdim=True)
        scores = scores.masked_fill(empty, 0)
        weights = scores.softmax(2).masked_fill(empty, 0)[..., :-1]
        kept = weights * factors[entry, :, down, across] if dropout else weights
        if trace is not None:
            trace.append(((entry, down), (k_entry, across), weights.detach(), kept.detach()))
        out[entry, down] = torch.einsum("hij,jhd->ihd", kept, v[k_entry, across])
        lse[entry, :, down] = scores.logsumexp(2).masked_fill(empty[..., 0], -math.inf)
    return out, lse


def ours(**arguments):
    return estoc.attention(**arguments, return_lse=True)


def results(function, arguments, grads, dtype=None):
    """The outputs, and the gradients if `grads` holds those of the output and perhaps the log-sum-exp."""
    names = [name for name in DIFFERENTIABLE if name in arguments]
    wanted = [name for name in names if grads and (name != "bias" or arguments[name].requires_grad)]
    leaves = {name: arguments[name].detach().to(dtype).requires_grad_(name in wanted) for name in names}
    out, lse = function(**arguments | leaves)
    found = {"out": out.detach(), "lse": lse.detach()}
    if grads:
        outputs = (out, lse)[: len(grads)]
        grads = [grad.to(output.dtype) for grad, output in zip(grads, outputs, strict=True)]
        inputs = [leaves[name] for name in wanted]
        values = torch.autograd.grad(outputs, inputs, grads, materialize_grads=True)
        found |= {f"d{name}": value for name, value in zip(wanted, values, strict=True)}
    return found


def error(result, exact):
    """The largest, over all elements. Equal infinities agree, and NaN never does."""
    assert result.shape == exact.shape
    difference = (result.double() - exact).abs().masked_fill(result == exact, 0).nan_to_num(math.inf)
    return float(difference.max()) if difference.numel() else 0.0


def check(arguments, backward=True, grad_lse=False, **options):
    """Every result is at most twice as far from float64 as PyTorch's own computation in the same type."""
    q, v = arguments["q"], arguments["v"]
    grads = [torch.randn(*q.shape[:3], v.shape[3]).to(q)] if backward else []
    if grad_lse:
        grads.append(torch.randn(len(q), q.shape[2], q.shape[1]).to(q))
    found = results(ours, arguments | options, grads)
    exact, plain = (results(attention, arguments, grads, dtype) for dtype in (torch.float64, None))
    ratios = {name: (error(found[name], exact[name]), error(plain[name], exact[name])) for name in exact}
    assert all(ours <= 2 * theirs < math.inf for ours, theirs in ratios.values()), ratios
    torch.testing.assert_close(found["lse"], exact["lse"].float(), rtol=1e-6, atol=2e-5)  # it is float32
    return found
