"""The random calls' checks see the faults that they are there for."""

import pytest
import torch
from stress import attending
from stress.draws import Draw, assert_within

import estoc


@pytest.mark.parametrize("place", [-1, 6])
def test_a_write_beside_an_allocation(place):
    def stray():
        out = torch.empty(2, 3)
        assert out.isnan().all()
        out.as_strided((), (), out.storage_offset() + place).zero_()

    draw = Draw("any", 0, 0, "cpu")
    draw.run(stray)
    with pytest.raises(AssertionError, match="around the output"):
        draw.check_memory()


def test_a_write_between_the_lines_of_an_output_or_into_an_input():
    draw = Draw("any", 0, 0, "cpu")
    out, given = (draw.place(torch.ones(2, 3), "stepped", written=written) for written in (True, False))
    out.as_strided((), (), out.storage_offset() + 1).zero_()
    given[1, 1] = 2
    with pytest.raises(AssertionError, match=r"around the output.*input 0"):
        draw.check_memory()


@pytest.mark.parametrize("wrong", [1 + 2**-7, torch.nan])
def test_one_wrong_element(wrong):
    with pytest.raises(AssertionError, match="1 of 2 wrong"):
        assert_within(torch.tensor([1, wrong]).bfloat16(), torch.ones(2).double(), 2**-9)


def test_attention_with_one_wrong_row_of_v(monkeypatch):
    """The log-sum-exp is right, so only the bound on the output can tell."""
    attention = estoc.attention

    def faulty(v, **arguments):
        return attention(v=v.index_fill(1, torch.tensor([v.shape[1] // 2]), 0), **arguments)

    monkeypatch.setattr(estoc, "attention", faulty)
    with pytest.raises(AssertionError, match="out has"):
        attending._attend(Draw("any", 0, 0, "cpu"), "dense", (64, 64))
