"""Families of random attention calls, and a bound on each element's error.

Kernels round the weights, their gradients and the output to the inputs' type. Each rounding moves a term by
at most `unit` of its size, independently of the others, so a sum moves by a few units of the root of its
terms' squares. `SPREAD` such roots are over ten standard deviations.
"""

import math
from itertools import accumulate

import torch
from attention import reference
from stress.draws import STYLES, assert_within

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SPREAD = 6
# In float32 the scores' own rounding rules: 2^-24 of a score of up to 32 is that much of its weight.
UNITS = {BF16: 2**-8, FP16: 2**-11, FP32: 2**-19}


def _slacks(arguments, grad, exact, trace):
    """By name, as in `reference.results`. `trace` has each sequence's weights."""
    q, k, v = (arguments[name].detach().double() for name in "qkv")
    unit, tiny = UNITS[arguments["q"].dtype], torch.finfo(arguments["q"].dtype).tiny
    scale, group = arguments.get("scale", q.shape[3] ** -0.5), q.shape[2] // k.shape[2]
    stored = k.shape[:2]
    if (table := arguments.get("page_table")) is not None:
        table = table.long().clamp(min=0)
        k, v = k[table].flatten(1, 2), v[table].flatten(1, 2)
    k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    squares = {"out": torch.zeros_like(exact["out"]), "dq": torch.zeros_like(q)}
    squares |= {"dk": torch.zeros_like(k), "dv": torch.zeros_like(v)}
    scores = q.new_zeros(len(q), q.shape[2], q.shape[1], k.shape[1]) if "dbias" in exact else None
    of_delta = torch.zeros_like(exact["lse"])
    for (entry, down), keys, weights, kept in trace:
        own_q, out = (each[entry, down].transpose(0, 1) for each in (q, exact["out"]))
        own_k, own_v = k[keys].transpose(0, 1), v[keys].transpose(0, 1)
        floor = (weights > 0).double() * tiny**2  # subnormal numbers round more coarsely
        of_weights = kept**2 + floor
        of_out = of_weights @ own_v**2 + out**2
        squares["out"][entry, down] = of_out.transpose(0, 1)
        if grad is None:
            continue
        own = grad[entry, down].double().transpose(0, 1)
        delta, shift = (own * out).sum(2, keepdim=True), (own**2 * of_out).sum(2, keepdim=True)
        alone = (kept * (own @ own_v.mT) - weights * delta) ** 2 + floor
        alone += kept**2 * (own**2 @ own_v.mT**2) * (UNITS[FP32] / unit) ** 2
        # A row's error in delta is common to its keys, so there the terms themselves add up.
        dq = alone @ own_k**2 + shift * (weights @ own_k.abs()) ** 2
        of_scores = alone + weights**2 * shift
        squares["dq"][entry, down] = scale**2 * dq.transpose(0, 1)
        squares["dk"][keys] += scale**2 * (of_scores.mT @ own_q**2).transpose(0, 1)
        squares["dv"][keys] += (of_weights.mT @ own**2).transpose(0, 1)
        of_delta[entry, :, down] = shift[..., 0]
        if scores is not None:
            scores[entry, :, down, keys[1]] = of_scores
    for name in ("dk", "dv"):
        each = squares[name] = squares[name].unflatten(2, (-1, group)).sum(3)
        if table is not None:
            pages = each.view(table.numel(), stored[1], *each.shape[2:])
            squares[name] = each.new_zeros(*stored, *each.shape[2:]).index_add(0, table.flatten(), pages)
    if scores is not None:
        squares["dbias"] = scores.sum_to_size(exact["dbias"].shape)
    if "dsinks" in exact:
        share = (arguments["sinks"].double()[:, None] - exact["lse"]).exp()
        squares["dsinks"] = (share**2 * of_delta).sum((0, 2))
    slacks = {name: SPREAD * unit * square.sqrt() for name, square in squares.items()}
    return slacks | {"lse": 2e-5 + 1e-6 * exact["lse"].abs().nan_to_num(posinf=0)}


def _cuts(draw, total, count):
    """Starts of `count` sequences. Some are empty, and rows may be left at both ends."""
    cuts = sorted(draw.random.randint(0, total) for _ in range(count + 1))
    if draw.chance(0.6):
        cuts[0], cuts[-1] = 0, total
    if count > 1 and draw.chance(0.3):
        cuts[1] = cuts[0]
    return cuts


def _keys(draw, layout, count, keys):
    """The first two sizes of k, its index tensors as lists, and which of its rows are in use."""
    lengths = [draw.pick(0, keys, keys, *[draw.random.randint(0, keys)] * 5) for _ in range(count)]
    if layout == "dense":
        return (count, keys), {}, None
    if layout == "padded":
        return (count, keys), {"k_lengths": lengths}, torch.arange(keys) < torch.tensor(lengths)[:, None]
    if layout == "packed":
        starts = list(accumulate([draw.pick(0, 0, 3), *lengths]))
        rows = torch.arange(max(1, starts[-1] + draw.pick(0, 0, 70)))[None]
        return rows.shape, {"k_starts": starts}, (rows >= starts[0]) & (rows < starts[-1])
    page = {"gappy": 2 * keys, "pages": 128 * draw.pick(1, 2), "small pages": draw.pick(1, 7, 16, 48)}[layout]
    offset = layout == "gappy" or draw.trait("starts in pages", False, False, True)
    starts = [draw.random.randint(0, keys if layout == "gappy" else 150) * offset for _ in range(count)]
    pages = 1 if layout == "gappy" else (max(starts) + keys) // page + 1
    first, positions = torch.tensor(starts)[:, None], torch.arange(pages * page)
    used = (positions >= first) & (positions < first + torch.tensor(lengths)[:, None])
    indices = {"k_lengths": lengths} | ({"k_starts": starts} if offset else {})
    if layout == "gappy":
        return (1, page), indices, used.any(0, keepdim=True)
    used, table = used.view(-1, page), torch.tensor(draw.random.sample(range(count * pages), count * pages))
    indices["page_table"] = table.masked_fill(~used.any(1), -1).view(count, pages).tolist()
    return (count * pages, page), indices, used[table.argsort()]


def _band(draw, keys):
    band = {"causal": draw.chance(0.4), "align": draw.pick("bottom_right", "top_left")}
    if draw.chance(0.35):
        band["window"] = tuple(draw.pick(None, 0, draw.size(keys), draw.size(keys)) for _ in range(2))
    return band


def _extras(draw, extra, dtype, shape):
    """`shape` is that of the scores."""
    if extra in ("bias", "trained bias", "mask", "padding mask"):
        sizes = [draw.pick(size, 1) for size in shape[:2]] + [1 if "padding" in extra else shape[2], shape[3]]
        style = draw.trait("bias's style", "padded", "padded", "odd")
        if "mask" in extra:
            mask = draw.normal(*sizes, dtype=FP32) > draw.pick(-1, 0, 2)
            mask[..., : draw.pick(0, draw.size(shape[3]))] = False
            mask[..., draw.pick(shape[3], draw.size(shape[3])) :] = False
            return {"mask": draw.place(mask, style)}
        bias = draw.normal(*sizes, dtype=draw.trait("bias's type", dtype, FP32))
        bias[..., : draw.pick(0, 0, draw.size(shape[3]))] = -math.inf
        return {"bias": draw.place(bias, style).requires_grad_("trained" in extra)}
    if extra == "soft cap and sinks":
        return {"softcap": draw.pick(1.5, 30.0), "sinks": draw.place(draw.normal(shape[1], dtype=FP32))}
    if extra == "dropout":
        seed = torch.tensor([draw.random.getrandbits(62)], device=draw.device)
        return {"dropout": draw.pick(0.1, 0.5), "seed": seed}
    return {}


def _attend(draw, layout, sizes, extra=None, backward=False, few=False, dtypes=(BF16, FP16)):
    dtype, (size, v_size) = draw.trait("type", *dtypes), sizes
    group = draw.trait("group", 1, 4, 6, 8) if few else draw.pick(1, 1, 2, 3)
    packed = layout in ("packed", "gappy") and draw.trait("packed queries", True, True, False)
    most, room = (
        ((3, 2, 300, 400), 1 << 17) if draw.simulated else ((12, 16, 3000, 9000 if few else 3000), 1 << 24)
    )
    if extra == "dropout":  # its reference is cubic, and on the CPU
        most, room = (3, 2, 300, 300), 1 << 17

    def fits(count, heads, queries, keys):
        rows, width = count * heads * group, max(size, v_size)
        whole = count**2 if extra and packed else 1  # a bias then spans all sequences
        return rows * max(whole * queries * keys, (queries + keys) * width // 4) <= room

    count, kv_heads, queries, keys = draw.sizes((*most[:2], 4 if few else most[2], most[3]), fits)
    queries += 0 if few or draw.chance(0.05) else 32
    keys += -keys % 16 if extra and draw.trait("whole vectors of keys", True, False) else 0
    heads, (k_shape, indices, used) = kv_heads * group, _keys(draw, layout, count, keys)
    q_shape = (1, count * queries) if packed else (count, queries)
    if packed:
        indices["q_starts"] = _cuts(draw, count * queries, count)
    loose = draw.trait("loose", *[False] * 5, True)

    def tensor(*shape, used=None):
        values = draw.normal(*shape, dtype=dtype)
        if used is not None:
            values.masked_fill_(~used.to(draw.device)[..., None, None], math.nan)
        order = draw.pick((0, 1, 2, 3), (0, 1, 2, 3), (0, 2, 1, 3), (1, 0, 2, 3))
        return draw.place(values, draw.trait("style", *STYLES[2:]) if loose else "padded", order)

    arguments = {"q": tensor(*q_shape, heads, size)}
    arguments |= {name: tensor(*k_shape, kv_heads, n, used=used) for name, n in (("k", size), ("v", v_size))}
    index_type = draw.trait("indices", torch.int32, torch.int32, torch.int64)
    for name, each in indices.items():
        arguments[name] = draw.place(torch.tensor(each, dtype=index_type, device=draw.device))
    positions = k_shape[1] * (len(indices["page_table"][0]) if "page_table" in indices else 1)
    arguments |= _band(draw, keys) | _extras(draw, extra, dtype, (q_shape[0], heads, q_shape[1], positions))
    if draw.chance(0.2):
        arguments["scale"] = draw.pick(-1, 0.25, 2) * size**-0.5
    grads = [tensor(*q_shape, heads, v_size)] if backward else []
    options = {"splits": draw.pick(None, None, None, 1, 2, 5)}

    found, trace = draw.run(reference.results, reference.ours, arguments | options, grads), []
    exact = reference.results(reference.attention, arguments | {"trace": trace}, grads, torch.float64)
    slacks = _slacks(arguments, grads[0] if grads else None, exact, trace)
    for name, result in found.items():
        assert_within(result, exact[name], slacks[name], name)


def prefill(draw):
    sizes = (64, 64), (128, 128), (256, 256), (40, 40), (192, 72), (128, 128), (96, 96), (512, 512), (21, 5)
    layout = draw.trait("layout", "dense", "packed", "padded", "pages", "gappy")
    extra = draw.trait("extra", None, None, "bias", "mask", "padding mask", "soft cap and sinks")
    _attend(draw, layout, draw.trait("sizes", *sizes), extra)


def decoding(draw):
    layout = draw.trait("layout", "dense", "padded", "small pages", "pages", "gappy")
    extra = draw.trait("extra", None, None, None, "padding mask", "soft cap and sinks")
    _attend(draw, layout, draw.trait("sizes", (128, 128), (64, 64), (80, 48), (256, 256)), extra, few=True)


def training(draw):
    sizes = draw.trait("sizes", (64, 64), (128, 128), (256, 256), (72, 40), (128, 128))
    layout = draw.trait("layout", "dense", "packed", "padded", "dense", "packed", "gappy", "small pages")
    extra = draw.trait("extra", *[None] * 4, "trained bias", "mask", "soft cap and sinks", "dropout", "bias")
    _attend(draw, "dense" if extra == "dropout" else layout, sizes, extra, backward=True)


def in_float32(draw):
    layout, sizes = (
        draw.trait("layout", "dense", "packed"),
        draw.trait("sizes", (64, 64), (128, 128), (24, 24)),
    )
    _attend(draw, layout, sizes, backward=draw.trait("backward", True, False), dtypes=[FP32])
