"""A check on ptxas. Version 12.8 can build a wgmma descriptor from a register that holds something else."""

import re
import subprocess

import triton


def stray_descriptors(cubin, folder):
    """The MMAs with a descriptor that does not stem from a masked address, in the order of the listing."""
    path = folder / "kernel.cubin"
    path.write_bytes(cubin)
    listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", path], text=True)
    addresses, found = set(), []
    for line in re.findall(r"\*/\s+(?:@\S+ )?(\w[^;]*);", listing):
        registers = [int(number) for number in re.findall(r"\bUR(\d+)", line)]
        if "gdesc" in line:  # four registers: A's descriptor, unless A is in registers, and then B's
            offsets = (2,) if re.search(r"R\d+, R\d+, gdesc", line) else (0, 2)
            found += [line] * any(registers[0] + offset not in addresses for offset in offsets)
        elif re.match(r"\S+ (U?P\w, )?UR\d", line):
            fresh = re.match(r"R2UR|USGXT.*0x[ef]|ULOP3.*0x[37]fff", line)
            (addresses.add if fresh or addresses & {*registers[1:]} else addresses.discard)(registers[0])
    return found
