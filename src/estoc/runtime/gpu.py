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
from estoc.runtime import cache, tensor_map
from estoc.runtime.compiler import Binary
from estoc.runtime.counters import CounterPool, CounterSet
from estoc.runtime.driver import check, setting_up
from estoc.runtime.launch import Float, Int, Launch, Pointer, TensorMap, leaves

_current_stream = torch._C._cuda_getCurrentRawStream


class Gpu:
    """The executor for one device. `target` may be any build that runs there."""

    def __init__(self, index: int, target: Target) -> None:
        facts = torch.cuda.get_device_properties(index)
        self.index = index
        self.sm = 10 * facts.major + facts.minor
        if not target.runs_on(self.sm):
            raise UnsupportedError(f"{target} code does not run on {facts.name}", f"sm_{self.sm}")
        self.machine = Machine(facts.name, target, facts.multi_processor_count, facts.L2_cache_size)
        self.context = check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(index))))
        self._counters = CounterPool(self.context)
        self._functions: dict[bytes, Any] = {}

    def prepare(self, launch: Launch) -> "BoundLaunch":
        binary = cache.binary_for(launch)
        with setting_up(self.context):
            if binary.cubin not in self._functions:
                self._functions[binary.cubin] = self._load(binary, launch.target, launch.cluster)
            return BoundLaunch(self, launch, binary, self._functions[binary.cubin])

    def counters(self) -> CounterSet:
        return self._counters.for_stream(_current_stream(self.index))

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


class BoundLaunch:
    """A launch whose parameters are laid out already. A call writes its addresses and floats, and goes."""

    def __init__(self, gpu: Gpu, launch: Launch, binary: Binary, function: Any) -> None:
        self._index = gpu.index
        self._context = int(gpu.context)
        self._function = function
        self._lock = threading.Lock()
        self._config = _launch_config(launch, binary)
        self._stream = 0
        self._lay_out([leaf for _, leaf in leaves(launch.args)])

    def _lay_out(self, args: list[Any]) -> None:
        self._tensors = 1 + max(
            (arg.slot for arg in args if isinstance(arg, Pointer | TensorMap)), default=-1
        )
        self._floats = 1 + max((arg.slot for arg in args if isinstance(arg, Float)), default=-1)
        self._pack = struct.Struct(f"{self._tensors}Q{self._floats}f").pack_into
        self._values = (ctypes.c_uint64 * (self._tensors + self._floats))()
        self._maps: list[tuple[int, Any]] = []
        self._addresses = [0] * self._tensors
        self._storage: list[Any] = []
        values = ctypes.addressof(self._values)
        parameters: list[int] = []
        for arg in args:
            match arg:
                case Pointer():
                    parameters.append(values + 8 * arg.slot)
                case Float():
                    parameters.append(values + 8 * self._tensors + 4 * arg.slot)
                case Int():
                    parameters += self._constants(arg.value)
                case TensorMap():
                    parameters += [self._map(arg), *self._constants(*arg.shape, *arg.strides)]
        parameters += self._constants(0, 0)  # Triton's two scratch pointers
        self._table = (ctypes.c_void_p * len(parameters))(*parameters)
        self._parameters = ctypes.addressof(self._table)

    def _constants(self, *values: int) -> range:
        # Little-endian, so an int32 parameter reads the right half of its cell.
        cells = (ctypes.c_int64 * len(values))(*values)
        self._storage.append(cells)
        return range(ctypes.addressof(cells), ctypes.addressof(cells) + 8 * len(values), 8)

    def _map(self, tensor: TensorMap) -> int:
        room = ctypes.create_string_buffer(2 * tensor_map.BYTES)
        self._storage.append(room)
        address = -(-ctypes.addressof(room) // tensor_map.BYTES) * tensor_map.BYTES
        tensor_map.encode(tensor, address)
        self._maps.append((tensor.slot, cu.CUtensorMap(_ptr=address)))
        return address

    def __call__(self, tensors: Sequence[Any], floats: Sequence[float]) -> None:
        if int(cu.cuCtxGetCurrent()[1]) != self._context:  # another device is current, or the thread is new
            with setting_up(cu.CUcontext(self._context)):
                return self(tensors, floats)
        addresses = [tensor.data_ptr() for tensor in tensors[: self._tensors]]
        stream = _current_stream(self._index)
        with self._lock:
            self._pack(self._values, 0, *addresses, *floats[: self._floats])
            previous, self._addresses = self._addresses, addresses
            for slot, encoded in self._maps:
                if addresses[slot] != previous[slot]:
                    result = cu.cuTensorMapReplaceAddress(encoded, addresses[slot])
                    if result[0]:
                        self._addresses = [0] * self._tensors
                        check(result)
            if stream != self._stream:
                self._config.hStream = self._stream = stream
            result = cu.cuLaunchKernelEx(self._config, self._function, self._parameters, 0)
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
