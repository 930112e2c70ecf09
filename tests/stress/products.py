"""Families of random products. Operands are small integers, so all but an activation's result is exact."""

import math
from itertools import accumulate

import torch
from formats.exact import PLAIN, values
from formulas import FORMULAS
from stress.draws import STYLES, assert_within

import estoc
from estoc.formats.catalog import FORMATS, find
from estoc.gemm.portable.thin import FLOAT32_TILES, TILES

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TYPES = PLAIN | {"bf16": BF16, "fp16": FP16, "fp32": FP32}
GATES = ("swiglu", "geglu", "geglu_tanh", "swiglu_clamped")
BATCHES = [((1,), (1,)), ((1,), ()), ((), (1,)), ((1, 1), (1, 1)), ((1, 0), (1,)), ((1, 0, 1), (0, 1, 0))]


def _sides(draw, batch=1, deepest=16384, tile=(256, 256)):
    """M, N and K. On a GPU they reach four waves of the largest tiles."""
    most, room, work = ((400, 400, 1100), 17, 23) if draw.simulated else ((8192, 8192, deepest), 24, 34)

    def fits(m, n, k):
        if batch * -(-m // tile[0]) * -(-n // tile[1]) > max(batch, 60 if draw.simulated else 10000):
            return False
        return batch * max(m * n, m * k, n * k) <= 1 << room and batch * m * n * k <= 1 << work

    m, n, k = draw.sizes(most, fits)
    return m, _lined(draw, "N", n), _lined(draw, "K", k) if draw.trait("K is lined", True, False) else k


def _lined(draw, axis, size):
    """Threads move vectors, pairs or single elements of a line, each in a binary of its own."""
    vectors = size + -size % 32
    return draw.trait(f"lines along {axis}", vectors, vectors, size // 4 * 4 + 2, size | 1)


def _options(draw, may_be_invariant=True):
    if may_be_invariant and draw.trait("batch_invariant", *[False] * 7, True):
        return {"batch_invariant": True}
    ways = [{"decomposition": way} for way in ("data_parallel", "split_k", "stream_k", "stream_k")]
    options = draw.pick({}, {}, {}, {"splits": draw.pick(2, 3, 4, 7, 8, 33)}, *ways)
    if draw.chance(0.3):
        options["preferred_cluster"] = draw.pick((1, 2), (2, 1), (2, 2), (1, 4), (4, 1))
    return options | draw.trait("deterministic", {}, {}, {}, {"deterministic": False})


def _place(draw, name, tensor, may_turn=True):
    order = list(range(tensor.dim()))
    if may_turn and draw.trait(f"{name} is turned", False, True):
        order[-2:] = order[:-3:-1]
    if tensor.dim() > 2 and draw.chance(0.2):
        order[:-1] = draw.random.sample(order[:-1], len(order) - 1)
    style = draw.pick(*STYLES) if draw.trait(f"{name} is loose", False, True) else "padded"
    return draw.place(tensor, style, order)


def _operand(draw, name, kind, *shape, may_turn=False, top=4, unit=1):
    """`kind` is a plain type, or a format with its element after a colon."""
    if kind in TYPES:
        tensor = draw.integers(*shape, dtype=TYPES[kind], top=top)
        return _place(draw, name, tensor * unit if tensor.itemsize > 1 else tensor, may_turn)
    format = find(*kind.split(":"))
    data = format.element.pack(draw.among(format.element.encode(torch.arange(-4.0, 5)), *shape))
    powers = torch.tensor([0.25, 0.5, 1, 2])
    scales = draw.place(draw.among(powers.to(format.scale_dtype), *format.scale_shape(shape)))
    overall = None
    if format.has_global_scale:
        overall = draw.place(draw.among(powers, *draw.trait("global scales", (), shape[:-1])))
    divides = format.has_global_scale and draw.trait("divides", False, True)
    return estoc.Quantized(
        format, torch.Size(shape), _place(draw, name, data, False), scales, overall, divides
    )


def _addend(draw, name, dtype, *shape):
    return draw.place(draw.integers(*shape, dtype=dtype), draw.trait(f"{name}'s style", "dense", *STYLES))


def _batches(draw):
    """Of both operands, broadcast against each other."""
    patterns = draw.pick(*BATCHES) if draw.chance(0.4) else ((), ())
    rank = max(map(len, patterns))
    whole = draw.sizes([6 if draw.simulated else 300] * rank, lambda *sizes: math.prod(sizes) <= 300)
    return [[size**used for size, used in zip(whole[rank - len(p) :], p, strict=True)] for p in patterns]


def _plain(draw, kinds, out_dtype, options, tops=lambda k: (4, 4)):
    """matmul or addmm, with or without `out`."""
    adds = draw.trait("addmm", False, True)
    batches = [(), ()] if adds else _batches(draw)
    batch = torch.broadcast_shapes(*batches)
    tile = options.get("tile", (256, 256))[:2][:: -1 if options.get("swap") else 1]
    m, n, k = _sides(draw, batch.numel(), 4096 if options.get("fast_accum") else 16384, tile)
    out_style = draw.trait("out", None, None, None, "padded", "turned", "odd")
    m = _lined(draw, "M", m) if out_style == "turned" else m
    m, n, k = (0 if draw.chance(0.005) else size for size in (m, n, k))
    shapes = [(*batches[0], m, k), (*batches[1], k, n)]
    if not adds and not batch:
        shapes = [(k,) if side == 1 else shape for side, shape in zip((m, n), shapes, strict=True)]
    a, b = (
        _operand(draw, name, kind, *shape, may_turn=True, top=top)
        for name, kind, shape, top in zip("ab", kinds, shapes, tops(k), strict=True)
    )
    if a.dim() > 1 and len(a) and draw.chance(0.05):
        a = a[:1].expand(a.shape)
    arguments, exact, options = (
        [a, b],
        a.double() @ b.double(),
        options | _options(draw, "tile" not in options),
    )
    if adds:
        c = _addend(draw, "c", out_dtype, *draw.trait("c", (m, n), (m, n), (n,), (m, 1)))
        halves = (0.5,) * out_dtype.is_floating_point
        alpha, beta = draw.pick(1, 1, -1, 2, *halves), draw.pick(1, 1, -2, *halves) * draw.chance(0.95)
        arguments, exact = [c, a, b], alpha * exact + beta * c.double()
        options |= {"alpha": alpha, "beta": beta}
    if out_style:
        order = list(range(exact.dim()))
        order[-2:] = order[:-3:-1] if out_style == "turned" else order[-2:]
        start = c.expand(m, n) if adds else torch.full_like(exact, 99, dtype=out_dtype)
        options["out"] = draw.place(start, out_style.replace("turned", "padded"), order, written=True)
        if adds and c.shape == (m, n) and draw.chance(0.3):
            arguments[0] = options["out"]
    result = draw.run(estoc.addmm if adds else estoc.matmul, *arguments, out_dtype=out_dtype, **options)
    assert result.dtype == out_dtype and result is options.get("out", result)
    assert_within(result, exact)


def dense(draw):
    kind = draw.trait("type", "bf16", "fp16")
    _plain(draw, (kind, kind), draw.trait("out_dtype", TYPES[kind], TYPES[kind], FP32), {})


def thin(draw):
    """Their kernels depend on how the operands lie, so each chunk has one tile."""
    tile = draw.trait("tile", *TILES, *FLOAT32_TILES)
    kind = "fp32" if tile in FLOAT32_TILES else draw.trait("type", "bf16", "fp16", "fp32")
    options = {"schedule": "thin", "tile": tile, "swap": draw.trait("swap", False, True)}
    _plain(draw, (kind, kind), TYPES[kind], options)


def float32(draw):
    """One operand has as many bits as leave the sums exact, so that its later pieces count."""
    precision = draw.trait("precision", None, "tf32", None, "bf16x9", "bf16x6", "bf16x3")

    def tops(k):
        bits = min({"tf32": 11, "bf16x3": 16}.get(precision, 24), 22 - k.bit_length())
        return draw.pick((1, 2**bits), (2**bits, 1))

    _plain(draw, ("fp32", "fp32"), FP32, {"precision": precision}, tops)


def eight_bits(draw):
    pairs = "int8 int8", "e4m3 e4m3", "uint8 int8", "e5m2 e4m3"
    kinds = draw.trait("types", *pairs).split()
    if "int8" in kinds:
        _plain(draw, kinds, torch.int32, {}, lambda k: [255 if kind == "uint8" else 127 for kind in kinds])
    else:
        _plain(draw, kinds, draw.trait("out_dtype", BF16, FP32, FP16), {"fast_accum": "e5m2" in kinds})


def _activation(draw, *others):
    name = draw.trait("activation", *others, *FORMULAS)
    gate = {"interleaved": draw.trait("interleaved", False, True)} if name in GATES else {}
    return {"activation": name, **gate} if name else {}


def _activated(sums, activation=None, interleaved=False, residual=0):
    """The exact result, and how far functions that are good to 4e-6, relative or absolute, may move it."""
    if activation in (None, "relu"):
        return (sums.relu() if activation else sums) + residual, 0.0
    result, factor = FORMULAS[activation](sums, interleaved), 1
    if activation in GATES:
        factor = 1 + (sums[..., 1::2] if interleaved else sums.chunk(2, -1)[1]).abs()
    return result + residual, 4e-6 * result.abs().clamp(min=factor) + 2**-22 * (result.abs() + abs(residual))


def _unit(k):
    """Brings sums to where activations bend."""
    return 2.0 ** -(k.bit_length() // 2 + 2)


def _linear(draw, kind, new_weight, function, scaled=False):
    m, n, k = _sides(draw)
    width, n = n, n * (1 + (function.get("activation") in GATES))
    rows = (2, m // 2) if m % 2 == 0 and kind != "fp8_block" and draw.chance(0.3) else (m,)
    x, weight = _operand(draw, "x", kind, *rows, k, unit=_unit(k) if function else 1), new_weight(n, k)
    own = TYPES[kind] if kind in ("bf16", "fp16", "fp32") else BF16
    dtype, given = draw.trait("out_dtype", own, own, FP32), {}
    sums = (
        values(x) @ (weight.dequantize(torch.float64) if type(weight) is estoc.Sparse else values(weight)).T
    )
    if scaled:
        for name, shape in (("row_scale", rows), ("column_scale", (n,))):
            given[name] = draw.place(draw.among(torch.tensor([0.5, 1, -2]), *shape))
        sums = sums * given["row_scale"][..., None] * given["column_scale"]
    if draw.trait("bias", False, True):
        given["bias"] = _addend(draw, "bias", dtype, n)
        sums = sums + given["bias"]
    if draw.trait("residual", False, False, True):
        given["residual"] = _addend(draw, "residual", dtype, *rows, width)
    result = draw.run(estoc.linear, x, weight, out_dtype=dtype, **given, **function, **_options(draw))
    assert result.dtype == dtype
    assert_within(result, *_activated(sums, **function, residual=given.get("residual", 0)))


def activated(draw):
    kind = draw.trait("type", "bf16", "fp16", "bf16", "fp32")

    def weight(n, k):
        return _operand(draw, "weight", kind, n, k, may_turn=draw.trait("may turn", False, True))

    _linear(draw, kind, weight, _activation(draw), scaled=draw.trait("scaled", False, False, True))


def _quantised(draw, kind, weight):
    function = _activation(draw) if draw.trait("activated", False, False, False, True) else {}
    _linear(draw, kind, lambda n, k: _operand(draw, "weight", weight, n, k), function)


def weight_only(draw):
    formats = "nvfp4 mxfp4 fp8_block int8_row mxfp8 mxfp6 fp8_row:e5m2 fp8_group".split()
    _quantised(draw, draw.trait("type", "bf16", "fp16"), draw.trait("format", *formats))


def both_quantised(draw):
    pairs = (
        "fp8_group fp8_block, fp8_row fp8_row, nvfp4 nvfp4, int8_row int8_row, mxfp8:e5m2 mxfp4, "
        "fp8:e5m2 fp8, fp8_block mxfp6:e3m2"
    )
    _quantised(draw, *draw.trait("formats", *pairs.split(", ")).split())


def sparse(draw):
    kind = draw.trait("type", "bf16", "fp8_row", "fp16", "int8_row", "fp32")

    def weight(n, k):
        if kind in TYPES:
            return estoc.sparsify(draw.integers(n, k, dtype=TYPES[kind]), prune=True)
        return estoc.sparsify(_operand(draw, "weight", kind, n, k), prune=True)

    _linear(draw, kind, weight, _activation(draw) if draw.trait("activated", False, False, True) else {})


def _with_gradients(function, grad, leaves, *arguments, **options):
    out = function(*arguments, **options)
    return out, *torch.autograd.grad(out, leaves, grad)


def _check_gradients(found, exact, grad, leaves):
    wanted = exact, *torch.autograd.grad(exact, leaves, grad.double(), materialize_grads=True)
    for index, (result, each) in enumerate(zip(found, wanted, strict=True)):
        assert_within(result, each, name=f"gradient {index - 1}" if index else "the result")


def gradients(draw):
    """With ones, the gradients of a batch's members are exact in 16 bits before they are added."""
    kind, form = draw.trait("type", "bf16", "fp16"), draw.trait("form", "matmul", "linear", "relu", "nvfp4")
    batches = _batches(draw) if form == "matmul" else ([], [])
    batch = torch.broadcast_shapes(*batches)
    m, n, k = (min(side, 2048) for side in _sides(draw, batch.numel()))
    k += -k % 8
    given = [_operand(draw, "a", kind, *batches[0], m, k, top=1)]
    if form == "matmul":
        given.append(_operand(draw, "b", kind, *batches[1], k, n, may_turn=True, top=1))
    else:
        given.append(_operand(draw, "b", "nvfp4" if form == "nvfp4" else kind, n, k))
        given.append(_addend(draw, "bias", TYPES[kind], n))
    wide = [values(each).requires_grad_() for each in given]
    exact = torch.matmul(*wide) if form == "matmul" else torch.nn.functional.linear(*wide)
    tracked = [index for index, each in enumerate(given) if isinstance(each, torch.Tensor)]
    leaves = [given[index].requires_grad_() for index in tracked]
    grad = _operand(draw, "grad", kind, *exact.shape, top=1)
    function, options = estoc.matmul if form == "matmul" else estoc.linear, _options(draw)
    if form == "relu":
        exact, options["activation"] = exact.relu(), "relu"
    found = draw.run(_with_gradients, function, grad, leaves, *given, **options)
    _check_gradients(found, exact, grad, [wide[index] for index in tracked])


def grouped(draw):
    """Rows after the last group hold NaN."""
    forms = "bf16 bf16 trained, bf16 mxfp4, fp16 fp16, fp8_group fp8_block, fp16 fp16 trained, bf16 nvfp4"
    kind, format, *trained = draw.trait("form", *forms.split(", ")).split()
    function = {} if trained else _activation(draw, *[None] * 4)
    experts = draw.size(6 if draw.simulated else 70)
    m, n, k = _sides(draw, -(-experts // 4))
    m, n = min(m * -(-experts // 4), 16384), n * (1 + (function.get("activation") in GATES))
    shares = [draw.pick(0, 1, 1, 1, 8) * draw.random.random() for _ in range(experts)]
    used = draw.pick(m, m, draw.random.randint(0, m))
    ends = [int(used * end / (sum(shares) or 1)) for end in accumulate(shares)]
    offsets = torch.tensor(ends, dtype=draw.trait("offsets", torch.int32, torch.int64), device=draw.device)
    dtype = TYPES.get(kind, BF16)
    x = _operand(draw, "x", kind, m, k, unit=_unit(k) if function else 1)
    given = [x, _operand(draw, "weight", format, experts, n, k, may_turn=True)]
    given += [_addend(draw, "bias", dtype, experts, n)] if draw.trait("bias", False, True) else []
    wide = [values(each).requires_grad_(bool(trained)) for each in given]
    pieces = wide[0].tensor_split(ends)
    members = zip(pieces, *(each.unbind() for each in wide[1:]), strict=False)
    sums = torch.cat(
        [*(torch.nn.functional.linear(*each) for each in members), wide[0].new_zeros(m - ends[-1], n)]
    )

    def spoil(rows):
        spare = torch.arange(m, device=draw.device)[:, None] >= ends[-1]
        return _place(draw, "x", rows.masked_fill(spare, math.nan), False)

    given[0] = spoil(x) if kind in TYPES else x
    arguments, options = (*given[:2], draw.place(offsets), *given[2:]), _options(draw)
    if trained:
        leaves, grad = [each.requires_grad_() for each in given], draw.integers(m, n, dtype=dtype)
        found = draw.run(_with_gradients, estoc.grouped_linear, spoil(grad), leaves, *arguments, **options)
        _check_gradients(found, sums, grad, wide)
    else:
        result = draw.run(estoc.grouped_linear, *arguments, **function, **options)
        assert_within(result, *_activated(sums, **function))


def _round_trip(tensor, format, element):
    quantized = estoc.quantize(tensor, format, element=element)
    return quantized, quantized.dequantize(tensor.dtype)


def quantising(draw):
    """The kernels give the bits that PyTorch's operators give on the CPU."""
    name = draw.trait("format", *dict.fromkeys(each.name for each in FORMATS))
    element = draw.trait("element", *(each.element.name for each in FORMATS if each.name == name))
    room = 1 << (14 if draw.simulated else 19)
    *rows, k = draw.sizes((3, 3000, 40000), lambda *sizes: math.prod(sizes) <= room)
    dtype, shape = draw.trait("type", BF16, FP16, FP32), (*rows[rows[0] == 1 :], _lined(draw, "K", k))
    powers = torch.tensor([0, 2**-9, 0.3, 1, 1, 300])
    tensor = (draw.normal(*shape, dtype=FP32) * draw.among(powers, *shape[:-1], 1)).to(dtype)
    quantized, back = draw.run(_round_trip, _place(draw, "x", tensor, False), name, element)
    with estoc.runtime.executor.using("none", None):
        wanted, wanted_back = _round_trip(tensor.cpu(), name, element)
    _assert_same_parts(quantized, wanted)
    assert_within(back.cpu(), wanted_back.double())


def _assert_same_parts(found, wanted):
    for name, part in found.parts.items():
        raw = [each.reshape(-1).view(torch.uint8).cpu() for each in (part, wanted.parts[name])]
        assert_within(raw[0], raw[1].double(), name=name)


def _pruned(tensor):
    pruned = estoc.sparsify(tensor, prune=True)
    return pruned, pruned.to_dense()


def sparsifying(draw):
    """Likewise. Small integers give many ties and zeros."""
    room, dtype = 1 << (14 if draw.simulated else 17), draw.trait("type", BF16, torch.int8, FP32)
    *rows, k = draw.sizes((3, 3000, 9000), lambda *sizes: math.prod(sizes) <= room)
    tensor = draw.integers(*rows[rows[0] == 1 :], k, dtype=dtype, top=draw.pick(1, 4, 127))
    pruned, back = draw.run(_pruned, _place(draw, "weight", tensor))
    with estoc.runtime.executor.using("none", None):
        wanted, wanted_back = _pruned(tensor.cpu())
    _assert_same_parts(pruned, wanted)
    assert_within(back.cpu(), wanted_back.double())
