"""Load and launch binaries through the CUDA driver, on PyTorch's current stream."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from typing import Any

import torch
from cuda.bindings import driver as cu

from estoc.arch import Machine, Target
from estoc.errors import UnsupportedError
from estoc.runtime import cache, memory, tensor_map
from estoc.runtime.compiler import Binary
from estoc.runtime.counters import CounterPool, CounterSet
from estoc.runtime.driver import check, setting_up
from estoc.runtime.executor import Executor, Run, Slots, check_real
from estoc.runtime.launch import Float, Int, Launch, Pointer, TensorMap, leaves, slot_count

_current_stream = torch._C._cuda_getCurrentRawStream
_dispatch_modes = torch._C._len_torch_dispatch_stack
_LOW_ADDRESS = 1 << 32  # below it, an address may be a mere offset from null
_ALIGNMENT = 512  # of each temporary, as if it had come from PyTorch's allocator by itself


class Gpu(Executor):
    """The executor for one device. `target` may be any build that runs there."""

    def __init__(self, index: int, target: Target) -> None:
        facts = torch.cuda.get_device_properties(index)
        self.index = index
        self.sm = 10 * facts.major + facts.minor
        if not target.runs_on(self.sm):
            raise UnsupportedError(f"{target} code does not run on {facts.name}", f"sm_{self.sm}")
        self.machine = Machine(facts.name, target, facts.multi_processor_count, facts.L2_cache_size)
        self.context = check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(index))))
        self.pool = CounterPool(self.context)
        self._functions: dict[bytes, Any] = {}

    def prepare(self, launch: Launch) -> Run:
        return self.chain([launch], Slots(range(slot_count([launch])), 0))

    def chain(self, launches: Sequence[Launch], slots: Slots) -> Run:
        binaries = [cache.binary_for(launch) for launch in launches]
        kernels = []
        with setting_up(self.context):
            for launch, binary in zip(launches, binaries, strict=True):
                if binary.cubin not in self._functions:
                    self._functions[binary.cubin] = self._load(binary, launch.target, launch.cluster)
                kernels.append((_launch_config(launch, binary), self._functions[binary.cubin]))
            return _Chain(self, launches, kernels, slots).run

    def counters(self) -> CounterSet:
        return self.pool.for_stream(_current_stream(self.index))

    def _load(self, binary: Binary, target: Target, cluster: int) -> Any:
        image = binary.cubin if target.binary_runs_on(self.sm) else binary.ptx.encode() + b"\0"
        function = check(cu.cuModuleGetFunction(check(cu.cuModuleLoadData(image)), binary.name.encode()))
        attribute = cu.CUfunction_attribute
        for name, value in (
            (attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.resources.shared_bytes),
            # An SM must drain to change its split of L1 and shared memory, so all our kernels use the same.
            (attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
        ):
            check(cu.cuFuncSetAttribute(function, name, value))
        if cluster > 8:
            allow = attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            check(cu.cuFuncSetAttribute(function, allow, 1))
        return function


class _Chain:
    """Launches whose parameters are laid out already. A call writes its addresses and floats, and goes.

    They share one row of cells: the given tensors, the temporaries, the counters, and then the floats.
    """

    def __init__(
        self, gpu: Gpu, launches: Sequence[Launch], kernels: Sequence[tuple[Any, Any]], slots: Slots
    ) -> None:
        self._index, self._context, self._lock = gpu.index, int(gpu.context), threading.Lock()
        self._given, self._floats = len(slots.given), slot_count(launches, Float)
        order, total = list(slots.given), 0
        self._offsets: list[int] = []
        for slot, (size, dtype) in slots.temporaries.items():
            if size:
                order.append(slot)
                self._offsets.append(total + -total % _ALIGNMENT)
                total = self._offsets[-1] + size * dtype.itemsize
        device = torch.device("cuda", gpu.index)
        self._allocate = memory.allocator([total], [1], torch.uint8, device) if total else None
        self._counters = None
        if slots.counters is not None:
            order.append(slots.counters)
            self._counters = gpu.pool.for_stream

        self._pack = struct.Struct(f"{len(order)}Q{self._floats}f").pack_into
        self._values = (ctypes.c_uint64 * (len(order) + self._floats))()
        self._addresses, self._stream = [0] * len(order), 0
        self._maps: list[tuple[int, Any]] = []
        self._storage: list[Any] = []
        self._kernels = [
            (*kernel, self._parameters(launch, order, slots.spare))
            for kernel, launch in zip(kernels, launches, strict=True)
        ]

    def _parameters(self, launch: Launch, order: list[int], spare: int) -> int:
        """The address of the table that points to each of the launch's parameters."""

        def cell(slot: int) -> int:
            return order.index(slot if slot in order else spare)

        values = ctypes.addressof(self._values)
        parameters: list[int] = []
        for _, arg in leaves(launch.args):
            match arg:
                case Pointer():
                    parameters.append(values + 8 * cell(arg.slot))
                case Float():
                    parameters.append(values + 8 * len(order) + 4 * arg.slot)
                case Int():
                    parameters += self._constants(arg.value)
                case TensorMap():
                    parameters += [self._map(arg, cell(arg.slot)), *self._constants(*arg.shape, *arg.strides)]
        parameters += self._constants(0, 0)  # Triton's two scratch pointers
        self._storage.append(table := (ctypes.c_void_p * len(parameters))(*parameters))
        return ctypes.addressof(table)

    def _constants(self, *values: int) -> range:
        # Little-endian, so an int32 parameter reads the right half of its cell.
        cells = (ctypes.c_int64 * len(values))(*values)
        self._storage.append(cells)
        return range(ctypes.addressof(cells), ctypes.addressof(cells) + 8 * len(values), 8)

    def _map(self, tensor: TensorMap, cell: int) -> int:
        room = ctypes.create_string_buffer(2 * tensor_map.BYTES)
        self._storage.append(room)
        address = -(-ctypes.addressof(room) // tensor_map.BYTES) * tensor_map.BYTES
        tensor_map.encode(tensor, address)
        self._maps.append((cell, cu.CUtensorMap(_ptr=address)))
        return address

    def run(self, tensors: Sequence[Any], floats: Sequence[float]) -> None:
        addresses = [tensor.data_ptr() for tensor in tensors[: self._given]]
        if min(addresses) < _LOW_ADDRESS or _dispatch_modes():
            check_real(tensors[: self._given])
        stream = _current_stream(self._index)
        if self._allocate:
            temporaries = self._allocate()  # the name keeps them until the kernels are in the stream
            base = temporaries.data_ptr()
            addresses += [base + offset for offset in self._offsets]
        if self._counters:
            addresses.append(self._counters(stream).address)
        if int(cu.cuCtxGetCurrent()[1]) == self._context:
            self._launch(addresses, floats, stream)
        else:  # another device is current, or the thread is new
            with setting_up(cu.CUcontext(self._context)):
                self._launch(addresses, floats, stream)

    def _launch(self, addresses: list[int], floats: Sequence[float], stream: int) -> None:
        with self._lock:
            self._pack(self._values, 0, *addresses, *floats[: self._floats])
            previous, self._addresses = self._addresses, addresses
            for cell, encoded in self._maps:
                if addresses[cell] != previous[cell]:
                    result = cu.cuTensorMapReplaceAddress(encoded, addresses[cell])
                    if result[0]:
                        self._addresses = [0] * len(addresses)
                        check(result)
            if stream != self._stream:
                for config, _, _ in self._kernels:
                    config.hStream = stream
                self._stream = stream
            for config, function, parameters in self._kernels:
                result = cu.cuLaunchKernelEx(config, function, parameters, 0)
                if result[0]:
                    check(result)


def _launch_config(launch: Launch, binary: Binary) -> Any:
    config = cu.CUlaunchConfig()
    together = launch.cluster * launch.team
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks * together, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = binary.resources.threads, 1, 1
    config.sharedMemBytes = binary.resources.shared_bytes
    attributes = []
    if launch.dependent:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        attributes.append(attribute)
    if together > 1:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = together, 1, 1
        attributes.append(attribute)
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config
