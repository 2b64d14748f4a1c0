"""Runs Python when an XLA graph runs on the CPU, and not when it is traced.

torch-xla can put a custom call into a graph, but has no working way to register its target for the CPU. XLA's own
registry is in the extension and is not exported, so we find it in the extension's symbol table.
"""

import ctypes
import functools
import hashlib
import mmap
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_wandb_xla.util import threads
from lightning_wandb_xla.util.patch import Patches
from lightning_wandb_xla.util.xla import native

Spec = tuple[tuple[int, ...], torch.dtype]
Function = Callable[[int, list[Tensor]], list[Tensor]]

_SYMBOLS = (
    "PyInit__XLAC",  # This one is exported too, so it shows where the extension was loaded.
    "_ZN3xla24CustomCallTargetRegistry6GlobalEv",
    "_ZN3xla24CustomCallTargetRegistry8RegisterERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEPvS8_",
)
_SYMBOL_TABLE = 2
_API_VERSION = 3  # XLA logs a complaint about each earlier one.
# XLA runs a graph of under 1,000 operations at once, in one of torch-xla's few threads and under the device's lock.
# A call that waited there would hold up the next sync, and the other devices. So each call brings this many.
_BALLAST = 2048
_POINTER = ctypes.c_void_p
_TARGET = ctypes.CFUNCTYPE(None, ctypes.POINTER(_POINTER), ctypes.POINTER(_POINTER))
_targets: dict[str, object] = {}
#: By their hashes.
_functions: dict[int, Function] = {}
_lock = threads.new_lock()
patches = Patches()
_NEEDS_GIL = "A compiled step waits for the device's lock with the GIL, which the graph that holds the lock needs."


class _String(ctypes.Structure):
    """A ``std::string`` of libstdc++, good enough to be read."""

    _fields_ = [("data", ctypes.c_char_p), ("length", ctypes.c_size_t), ("unused", ctypes.c_char * 16)]


def prepare(devices: int) -> None:
    """Set up the CPU client, before the first graph of a process that will make host calls.

    The CPU client cannot free a buffer that it gave to a graph for reuse until that graph has ended, and by chance that
    wait falls in the very sync that starts it. So a process with one device runs its graphs under the device's lock:
    then it is always the next sync that waits. With several, they would take turns, and never meet in a collective.
    """
    reuses_buffers = os.getenv("XLA_ENABLE_PARAM_ALIASING") not in ("0", "false")
    os.environ["PJRT_CPU_ASYNC_CLIENT"] = "0" if reuses_buffers and devices == 1 else "1"
    os.environ["XLA_THREAD_POOL_SIZE"] = str(4 * devices)  # the wait may also fall in one of torch-xla's threads
    patches.apply()


@patches.wrap("torch_xla", ":_XLAC._run_cached_graph", why=_NEEDS_GIL)
@patches.wrap("torch_xla", ":_XLAC._get_graph_hash", why=_NEEDS_GIL)
def _wait_without_gil(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    from lightning_wandb_xla.xla import api

    api.wait_for_dispatch(torch.device("xla", device_index()))
    return original(*args, **kwargs)


def device_index(name: str = "") -> int:
    """Return the index of a device within this process. By default it is the calling thread's."""
    return torch.device(name or native()._xla_get_default_device()).index


def call(label: str, function: Function, number: int, inputs: Sequence[Tensor], outputs: list[Spec]) -> list[Tensor]:
    """Put ``function(number, inputs)`` into the graph of the inputs' device.

    It runs in a thread of XLA's, and must not raise. The label is a part of the graph's hash. The function and the
    number travel as data, so that ranks have the same graphs, and a new number compiles nothing.
    """
    _functions[hash(function)] = function
    ballast = torch.tensor([~hash(function), ~number], device="cpu").view(torch.int32).repeat(_BALLAST // 4)
    device = inputs[0].device
    operands = [ballast.to(device).bitwise_not(), *inputs]
    given = list(map(_stored_as, operands))
    name = "emulated_" + hashlib.sha256(repr((label, given, outputs)).encode()).hexdigest()[:16]
    with _lock:
        if name not in _targets:  # It must be known first, since torch-xla's eager mode runs the call at once.
            wanted = [_stored_as(torch.empty(shape, dtype=dtype, device=device)) for shape, dtype in outputs]
            _targets[name] = _TARGET(functools.partial(_run, given, wanted))
            find_registry()(name.encode(), _targets[name])
    shapes, dtypes = zip(*outputs, strict=True)
    return native()._xla_custom_call(operands, name, shapes, dtypes, False, "", _API_VERSION, {})


def _stored_as(tensor: Tensor) -> Spec:
    """Return the shape and type of the tensor's buffer. With ``XLA_USE_BF16`` that is not the tensor's own."""
    from torch_xla.core import xla_builder

    return tuple(tensor.shape), xla_builder.Op.to_torch_type(xla_builder.tensor_shape(tensor).dtype)


def as_bytes(tensor: Tensor) -> bytes:
    """Return the data of one of a host call's inputs."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def as_tensor(spec: Spec, source: bytes | int) -> Tensor:
    """Return a copy of the bytes, or of those at an address."""
    shape, dtype = spec
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), source, tensor.nbytes)
    return tensor


def _run(given: list[Spec], wanted: list[Spec], out: Any, operands: Any) -> None:
    ballast, *inputs = map(as_tensor, given, operands)
    function, number = ballast.view(torch.int64)[:2].tolist()
    results = _functions[function](number, inputs)
    places = [out] if len(wanted) == 1 else out[: len(wanted)]  # Several outputs come as an array of pointers.
    for place, result, (shape, dtype) in zip(places, results, wanted, strict=True):
        result = result.to(dtype).reshape(shape).contiguous()
        ctypes.memmove(place, result.data_ptr(), result.nbytes)


@functools.cache
def find_registry() -> Callable[[bytes, object], None]:
    """Return the function that registers a custom call's target under a name."""
    from torch_xla import _XLAC

    try:
        anchor, get, register = _addresses(_XLAC.__file__)
    except (OSError, LookupError) as error:
        raise RuntimeError(
            f"The emulator cannot call Python from a graph, since {_XLAC.__file__} lacks what it needs ({error})."
            " Install the wheel from PyPI, on Linux: pip install --force-reinstall --no-deps torch-xla==2.9.0"
        ) from None
    base = ctypes.cast(ctypes.CDLL(_XLAC.__file__).PyInit__XLAC, _POINTER).value - anchor  # type: ignore[operator]
    registry = ctypes.CFUNCTYPE(_POINTER)(base + get)()
    text = ctypes.POINTER(_String)
    add = ctypes.CFUNCTYPE(None, _POINTER, text, _TARGET, text)(base + register)
    return lambda name, target: add(registry, _String(name, len(name)), target, _String(b"Host", 4))


def _addresses(path: str) -> Iterator[int]:
    """Yield the symbols' addresses. It searches the file's bytes, since to parse them all would take seconds."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[:6] != b"\x7fELF\x02\x01":
            raise LookupError("it is not a 64-bit little-endian ELF file")
        start, size, count = struct.unpack_from("<Q10xHH", data, 0x28)
        sections = [struct.unpack_from("<4xI16xQQI", data, start + i * size) for i in range(count)]
        for kind, offset, length, link in sections:
            if kind == _SYMBOL_TABLE:
                symbols = np.frombuffer(data[offset : offset + length], "<u4,<u4,<u8,<u8")
                _, strings, length, _ = sections[link]
                break
        else:
            raise LookupError("it has no symbol table")
        for name in _SYMBOLS:
            at = data.find(f"\0{name}\0".encode(), strings, strings + length)
            found = symbols["f2"][symbols["f0"] == at + 1 - strings]
            if at < 0 or not found.size:
                raise LookupError(f"it has no symbol {name}")
            yield int(found[0])
