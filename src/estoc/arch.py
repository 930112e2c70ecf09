"""The table of NVIDIA targets: what each chip has, and which code runs on which device."""

import re
from dataclasses import dataclass
from typing import Literal

from estoc.errors import ArgumentError, UnsupportedError

KIB = 1024


@dataclass(frozen=True)
class Chip:
    """One compute capability. The last four fields describe its best-known product, for the cost model."""

    sm: int
    products: str
    features: frozenset[str]
    shared_bytes: int  # the most that one block can have
    sms: int
    l2_mib: int
    tflops: int  # dense 16-bit, FP32 accumulation
    gbytes_per_s: int

    @property
    def largest_cluster(self) -> int:
        """A cluster must lie within one group of SMs, and Thor's groups are small."""
        if "cluster" not in self.features:
            return 1
        return 4 if "tegra" in self.features else 16 if "multicast" in self.features else 8


def _chip(sm: int, products: str, features: str, shared_kib: int, *typical: int) -> Chip:
    return Chip(sm, products, frozenset(features.split()), shared_kib * KIB, *typical)


_HOPPER_ON = "mma fp8 tma cluster pdl"
_TCGEN05 = f"{_HOPPER_ON} multicast clc block_scale tcgen05"

CHIPS = {
    chip.sm: chip
    for chip in (
        _chip(80, "A100, A30", "mma", 163, 108, 40, 312, 1935),
        _chip(86, "A10, A40, RTX 30", "mma", 99, 84, 6, 150, 696),
        _chip(87, "Orin", "mma tegra", 163, 16, 4, 43, 205),
        _chip(89, "L4, L40, RTX 40", "mma fp8", 99, 128, 72, 165, 1008),
        _chip(90, "H100, H200, GH200", f"{_HOPPER_ON} multicast wgmma", 227, 132, 50, 989, 3350),
        _chip(100, "B200, GB200", f"{_TCGEN05} tcgen05_int8", 227, 148, 126, 2250, 8000),
        _chip(103, "B300, GB300", _TCGEN05, 227, 148, 126, 2250, 8000),
        _chip(110, "Thor", f"{_TCGEN05} tcgen05_int8 tegra", 227, 20, 32, 258, 273),
        _chip(120, "RTX 50, RTX PRO 6000", f"{_HOPPER_ON} clc block_scale", 99, 170, 96, 210, 1792),
        _chip(121, "DGX Spark", f"{_HOPPER_ON} clc block_scale", 99, 48, 24, 100, 273),
    )
}

# CUDA 12 calls Thor 10.1; CUDA 13 calls it 11.0.
_RENAMED = {101: 110}

# Chips that not every supported Triton can build for, with the first version that can.
_NEEDS_TRITON = {110: (3, 7)}

# Instructions that a plain build may not use, with the suffixes that unlock them.
_NEEDS_SUFFIX = {"wgmma": "a", "tcgen05_int8": "a", "tcgen05": "af", "block_scale": "af"}

_TORCH_NAMES = {
    "ampere": "8.0;8.6+PTX",
    "ampere+tegra": "8.7",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0;10.3;12.0;12.1+PTX",
    "blackwell+tegra": "11.0",
    "volta": "7.0+PTX",
    "turing": "7.5+PTX",
}

_ENTRY = r"[^;,\s\"']+"
_SPELLING = re.compile(r"(?:sm_?|compute_)?(\d+)\.?(\d)([af]?)(\+ptx)?")


@dataclass(frozen=True)
class Target:
    """What a kernel is built for: a chip, NVIDIA's suffix, and whether the driver may compile its PTX."""

    sm: int
    suffix: Literal["", "a", "f"] = ""
    ptx: bool = False

    def __str__(self) -> str:
        return f"sm_{self.sm}{self.suffix}{'+PTX' if self.ptx else ''}"

    @property
    def chip(self) -> Chip:
        return CHIPS[self.sm]

    def has(self, feature: str) -> bool:
        """Whether code built for this target may use `feature`."""
        unlocked = feature not in _NEEDS_SUFFIX or self.suffix in tuple(_NEEDS_SUFFIX[feature])
        return unlocked and feature in self.chip.features

    def binary_runs_on(self, sm: int) -> bool:
        """Whether this target's machine code runs on a device of capability `sm`."""
        sm = _RENAMED.get(sm, sm)
        tegra = any("tegra" in CHIPS[side].features for side in (sm, self.sm) if side in CHIPS)
        if self.suffix == "a" or tegra:
            return sm == self.sm
        return sm // 10 == self.sm // 10 and sm >= self.sm

    def runs_on(self, sm: int) -> bool:
        """Whether it runs there at all. Only plain PTX carries over to later generations."""
        return self.binary_runs_on(sm) or (self.ptx and not self.suffix and sm >= self.sm)

    @property
    def buildable(self) -> bool:
        """Whether the installed Triton can compile for it."""
        return self.sm not in _NEEDS_TRITON or triton_version() >= _NEEDS_TRITON[self.sm]

    def check_buildable(self) -> None:
        if not self.buildable:
            needed = ".".join(map(str, _NEEDS_TRITON[self.sm]))
            nearest = f"{FORWARD_TARGET}, which that GPU's driver compiles"
            raise UnsupportedError(f"building for {self} needs Triton {needed} or later", nearest)

    def builds(self) -> tuple["Target", ...]:
        """The builds that this name stands for. From sm_90 on, Triton emits only `a` targets."""
        if self.suffix == "f":
            return tuple(Target(sm, "a") for sm in CHIPS if self.binary_runs_on(sm))
        if self.sm < 90:
            return (self,)
        forward = (FORWARD_TARGET,) if self.ptx and not self.suffix else ()
        return (Target(self.sm, "a"), *forward)


# Needs no more shared memory than any later chip has, and its PTX runs on all of them.
FORWARD_TARGET = Target(89, ptx=True)


@dataclass(frozen=True)
class Machine:
    """A GPU as the builder sees it: real, simulated, or only imagined for `explain`."""

    name: str
    target: Target
    sms: int
    l2_bytes: int
    real: bool = True

    @staticmethod
    def typical(target: Target) -> "Machine":
        chip = target.chip
        return Machine(chip.products.split(",")[0], target, chip.sms, chip.l2_mib * KIB * KIB, real=False)


def triton_version() -> tuple[int, ...]:
    import triton  # which `import estoc` should not wait for

    return tuple(map(int, triton.__version__.split(".")[:2]))


def _read(name: str) -> tuple[int, re.Match[str]]:
    match = _SPELLING.fullmatch(name.strip().lower())
    if not match:
        advice = "write it like sm_90a, 90a, 9.0 or 8.6+PTX. `estoc info` lists the GPUs"
        raise ArgumentError(f"arch: cannot read {name!r}; {advice}")
    sm = int(match[1] + match[2])
    return _RENAMED.get(sm, sm), match


def parse(name: str) -> Target:
    """Read one target: `sm_90a`, `90a`, `9.0a`, `8.6+PTX`, `100f`."""
    sm, match = _read(name)
    if sm not in CHIPS:
        nearest = max((known for known in CHIPS if known < sm), default=min(CHIPS))
        known = ", ".join(map(str, CHIPS))
        raise UnsupportedError(f"sm_{sm} is not among the targets ({known})", f"sm_{nearest}")
    suffix: Literal["", "a", "f"] = "a" if match[3] == "a" else "f" if match[3] == "f" else ""
    if suffix and sm < {"a": 90, "f": 100}[suffix]:
        raise UnsupportedError(f"sm_{sm} has no '{suffix}' form", str(Target(sm).builds()[0]))
    return Target(sm, suffix, bool(match[4]))


def _entries(names: str) -> list[str]:
    entries = re.findall(_ENTRY, names)
    if not entries:
        raise ArgumentError("arch: the list is empty")
    return [name for entry in entries for name in _TORCH_NAMES.get(entry.lower(), entry).split(";")]


def parse_list(names: str) -> tuple[Target, ...]:
    """The builds for a list in the spelling of TORCH_CUDA_ARCH_LIST or CUTLASS_NVCC_ARCHS."""
    return tuple(dict.fromkeys(build for name in _entries(names) for build in parse(name).builds()))


def serving(names: str) -> dict[str, tuple[Target, ...]]:
    """For each entry of such a list, the builds that its GPUs will run. Those before sm_80 run none."""
    found = {}
    for name in _entries(names):
        sm, _ = _read(name)
        wanted = parse(name).builds() if sm in CHIPS else (Target(sm),)
        builds = (build if build.ptx else for_device(build.sm) for build in wanted)
        found[name] = tuple(dict.fromkeys(filter(None, builds)))
    return found


def resolve(name: "str | Target") -> Target:
    """The one build meant by a single name: `sm_90` and `sm_100f` mean sm_90a and sm_100a."""
    if isinstance(name, Target):
        return name.builds()[0]
    if not isinstance(name, str):
        raise TypeError(f"arch must be a string such as 'sm_90a' or '8.6', not {name!r}")
    if len(re.findall(_ENTRY, name)) > 1:
        raise ArgumentError(f"arch: give one target, not the list {name!r}")
    return parse_list(name)[0]


def for_device(sm: int) -> Target | None:
    """The build that serves a device, or None before sm_80. It is PTX if we or Triton lack that chip."""
    sm = _RENAMED.get(sm, sm)
    if sm in CHIPS and Target(sm).buildable:
        return resolve(Target(sm))
    return next((plain for plain in (FORWARD_TARGET, Target(86, ptx=True)) if plain.runs_on(sm)), None)
