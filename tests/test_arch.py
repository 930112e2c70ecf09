import pytest

import estoc
from estoc import arch


@pytest.mark.parametrize(
    ("spelled", "builds"),
    [
        ("8.0;8.6+PTX", "sm_80 sm_86+PTX"),
        ("8.0 8.9  9.0a", "sm_80 sm_89 sm_90a"),
        ('"80;90a;100f"', "sm_80 sm_90a sm_100a sm_103a"),
        ("103f;120f", "sm_103a sm_120a sm_121a"),
        ("101a;10.1;101f;110", "sm_110a"),
        ("sm_90, SM_90A,", "sm_90a"),
        ("Ampere;Ada", "sm_80 sm_86+PTX sm_89+PTX"),
        ("Hopper", "sm_90a sm_89+PTX"),
        ("Blackwell+Tegra", "sm_110a"),
    ],
)
def test_lists_as_torch_and_cutlass_spell_them(spelled, builds):
    assert " ".join(map(str, arch.parse_list(spelled))) == builds


@pytest.mark.parametrize(
    ("spelled", "error", "message"),
    [
        ("7.5", estoc.UnsupportedError, "sm_75 is not among.*sm_80"),
        ("80a", estoc.UnsupportedError, "no 'a' form"),
        ("90f", estoc.UnsupportedError, "no 'f' form.*sm_90a"),
        ("h100", ValueError, "cannot read 'h100'"),
        (" ; ", ValueError, "empty"),
    ],
)
def test_a_bad_list_says_why(spelled, error, message):
    with pytest.raises(error, match=message):
        arch.parse_list(spelled)


@pytest.mark.parametrize(
    ("target", "devices"),
    [
        ("80", [80, 86, 89]),
        ("87", [87]),
        ("8.9+PTX", [89, 90, 100, 101, 103, 110, 120, 121]),
        ("90a", [90]),
        ("9.0a+PTX", [90]),
        ("100", [100, 103]),
        ("100f", [100, 103]),
        ("100a", [100]),
        ("101a", [101, 110]),
        ("120f", [120, 121]),
        ("121f", [121]),
    ],
)
def test_what_runs_where(target, devices):
    known = [75, 80, 86, 87, 89, 90, 100, 101, 103, 110, 120, 121]
    assert [sm for sm in known if arch.parse(target).runs_on(sm)] == devices


def test_features_follow_the_chip_and_the_suffix():
    assert [sm for sm in arch.CHIPS if arch.Target(sm, "a").has("wgmma")] == [90]
    assert not arch.parse("90").has("wgmma")
    assert arch.parse("100f").has("tcgen05") and not arch.parse("100f").has("tcgen05_int8")
    assert not arch.parse("103a").has("tcgen05_int8")


def test_devices_outside_the_table():
    assert arch.for_device(75) is None
    assert [str(arch.for_device(sm)) for sm in (88, 130)] == ["sm_86+PTX", "sm_89+PTX"]
