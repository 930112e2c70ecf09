"""Lengths, bands, layouts and splits drawn at random, to meet the edges that no scenario names."""

from itertools import accumulate

import torch
from attention import reference
from attention.scenarios import ints, qkv
from hypothesis import given, settings
from hypothesis import strategies as st

import estoc

LENGTH = st.sampled_from([0, 1, 2, 31, 63, 64, 65, 127, 128, 129, 192, 257])
SIDE = st.none() | LENGTH


@settings(max_examples=20)
@given(
    target=st.sampled_from(["sm_90a", "sm_86"]),
    lengths=st.lists(st.tuples(LENGTH, LENGTH), min_size=1, max_size=3),
    packed=st.booleans(),
    keys=st.sampled_from(["dense", "packed", "padded"]),
    size=st.sampled_from([64, 128, 256]),
    band=st.fixed_dictionaries(
        {
            "causal": st.booleans(),
            "window": st.tuples(SIDE, SIDE),
            "align": st.sampled_from(["top_left", "bottom_right"]),
        }
    ),
    splits=st.sampled_from([None, 3]),
)
def test_each_query_sees_exactly_its_keys(target, lengths, packed, keys, size, band, splits):
    """With equal scores the results count and average visible rows, so one wrong pair shows."""
    q_lengths, k_lengths = zip(*lengths, strict=True)
    rows = sum(q_lengths) if packed else max(q_lengths)
    total = sum(k_lengths) if keys == "packed" else max(k_lengths)
    shape = {
        "kv_heads": 1,
        "size": size,
        "dtype": torch.float16,
        "k_batch": 1 if keys == "packed" else len(lengths),
    }
    arguments = qkv("cpu", 1 if packed else len(lengths), rows + 1, total + 1, **shape) | band
    arguments["q"].zero_()
    if packed:
        arguments["q_starts"] = ints("cpu", 0, *accumulate(q_lengths))
    if keys == "packed":
        arguments["k_starts"] = ints("cpu", 0, *accumulate(k_lengths))
    elif keys == "padded":
        arguments["k_lengths"] = ints("cpu", *k_lengths)
    grads = [torch.randn_like(arguments["q"])]
    exact = reference.results(reference.attention, arguments, grads, torch.float64)
    with estoc.simulate(target, sms=3):
        found = reference.results(reference.ours, arguments | {"splits": splits}, grads)
    torch.testing.assert_close(found.pop("lse"), exact["lse"].float())
    for name, result in found.items():
        # A few roundings to float16 of the largest element; dq is pure rounding where a row sees one key.
        assert reference.error(result, exact[name]) <= 2**-9 * max(1.0, float(exact[name].abs().max())), name
