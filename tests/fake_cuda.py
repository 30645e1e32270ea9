"""One CUDA device, faked on the CPU, for the tests marked `gpu`.

A tensor is on the device if its storage is marked so. What CUDA refuses is refused: operands on two devices, NumPy on
the device, and a CPU generator for the device's numbers. Convolutions and matrix products keep ten bits where torch's
TF32 switches allow it, and autocast for "cuda" acts on the device alone. Streams and events do nothing, so races go
unseen, as do the limits of memory and of real kernels.
"""

import threading
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # optimisers import it late, and it would then look into the device
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cuda", 0)
HOST = torch.device("cpu")

_ON_DEVICE, _PINNED = set(), set()  # not attributes of the storages, which torch 2.9 can lose

_CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "bmm"}
_INDEXING = {"__getitem__", "__setitem__", "index_put_"}
_ACROSS_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}
_SHAPE_ALONE = {"view_as", "reshape_as", "expand_as"}


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return StorageWeakRef(tensor.untyped_storage()) if tensor.layout == torch.strided else None


def _is_on_device(tensor):
    return _storage(tensor) in _ON_DEVICE


def _mark(tensor):
    _ON_DEVICE.add(_storage(tensor))
    return tensor


def _names_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _as_tf32(tensor):
    """Rounded to ten bits after the point. Gradients pass unchanged."""
    exact = tensor.detach()
    mantissa, exponent = torch.frexp(exact)
    return tensor + (torch.ldexp((mantissa * 2**11).round() / 2**11, exponent) - exact)


def _allows_tf32(name):
    if name in _CONVOLUTIONS:
        return torch.backends.cudnn.conv.fp32_precision == "tf32"
    return name in _PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextmanager
def _under_cudas_autocast():
    before = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    torch.set_autocast_enabled("cpu", torch.is_autocast_enabled("cuda"))
    torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
    try:
        yield
    finally:
        torch.set_autocast_enabled("cpu", before[0])
        torch.set_autocast_dtype("cpu", before[1])


def _attribute(getter, tensor):
    name = getattr(getter.__self__, "__name__", "")
    if not _is_on_device(tensor):
        return getter(tensor)
    placement = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
    value = placement[name] if name in placement else getter(tensor)
    return _mark(value) if isinstance(value, Tensor) else value  # autograd makes `grad` out of sight


def _moved(tensor, *arguments, copy=False, memory_format=torch.preserve_format, **options):
    """`Tensor.to`."""
    if arguments and isinstance(arguments[0], Tensor):
        device, dtype = DEVICE if _is_on_device(arguments[0]) else arguments[0].device, arguments[0].dtype
    else:
        device, dtype, *_ = torch._C._nn._parse_to(*arguments, **options)
    arrives = _is_on_device(tensor) if device is None else _names_cuda(device)
    copy = copy or arrives != _is_on_device(tensor)
    result = tensor.to(device=HOST if arrives else device, dtype=dtype, copy=copy, memory_format=memory_format)
    return _mark(result) if arrives else result


def _pinned(tensor):
    if _is_on_device(tensor):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    copy = tensor.clone()
    _PINNED.add(_storage(copy))
    return copy


def _refuse_mixing(name, operands):
    on_host = [tensor for tensor in operands if not _is_on_device(tensor)]
    if len(on_host) == len(operands) or name in _ACROSS_DEVICES | _SHAPE_ALONE:
        return
    if name in ("numpy", "__array__"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    if name in _INDEXING:  # the host's indices may choose on the device, but not the reverse
        is_mixed = not _is_on_device(operands[0]) and any(map(_is_on_device, operands[1:]))
    else:  # a lone number on the host is read as a Python number, but cannot be written to
        is_written = name.endswith("_") and not name.endswith("__") and not _is_on_device(operands[0])
        is_mixed = is_written or any(tensor.ndim for tensor in on_host)
    if is_mixed:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found cuda:0 and cpu")


_METHODS = {
    "to": _moved,
    "cpu": lambda tensor, **options: _moved(tensor, HOST, **options),
    "cuda": lambda tensor, *_, **__: _moved(tensor, DEVICE),
    "type_as": _moved,
    "pin_memory": lambda tensor, *_, **__: _pinned(tensor),
    "is_pinned": lambda tensor, *_, **__: _storage(tensor) in _PINNED,
    "record_stream": lambda *_: None,
}


class _Device(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), dict(options or {})
        if name == "__get__":
            return _attribute(function, arguments[0])
        if name in _METHODS:
            return _METHODS[name](*arguments, **options)
        if name in ("_parse_to", "device"):
            return function(*arguments, **options)
        if name == "numpy" and options.get("force"):
            return function(*arguments, **options).copy()
        if options.pop("pin_memory", False):
            return _pinned(function(*arguments, **options))
        if name in ("as_tensor", "tensor") and isinstance(arguments[0], Tensor):
            return _moved(arguments[0], device=options.get("device"), dtype=options.get("dtype"))

        operands = _tensors_in(arguments[:1] if name == "__deepcopy__" else arguments, options)  # not the memo's
        _refuse_mixing(name, operands)
        if options.get("device") is not None:
            on_device = _names_cuda(options["device"])
        elif name in _ACROSS_DEVICES | _SHAPE_ALONE:
            on_device = _is_on_device(operands[0])
        else:
            on_device = any(map(_is_on_device, operands))
        if not on_device:
            return function(*arguments, **options)
        return self._run_on_device(function, name, arguments, options, operands)

    def _run_on_device(self, function, name, arguments, options, operands):
        if options.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if options.get("device") is not None:
            options["device"] = HOST
        if _allows_tf32(name) and arguments[0].dtype == torch.float32 and not torch.is_autocast_enabled("cuda"):
            arguments = (_as_tf32(arguments[0]), _as_tf32(arguments[1]), *arguments[2:])
        if name in ("as_tensor", "asarray"):  # which would share a NumPy array's memory
            return _mark(function(*arguments, **options).clone())
        with _under_cudas_autocast():
            result = function(*arguments, **options)
        for tensor in _tensors_in(result):
            if not any(tensor is operand for operand in operands):
                _mark(tensor)
        return result


class _Queue(nullcontext):
    """A stream or an event. Work is done as it is asked for, so there is never any to wait for."""

    device = DEVICE

    def __init__(self, *_, **__):
        super().__init__(self)

    def _nothing(self, *_):
        pass

    record = wait = synchronize = wait_event = wait_stream = _nothing

    def record_event(self, event=None):
        return event or _Queue()

    def query(self):
        return True

    def is_capturing(self):
        return False


_MEMORY = 16 << 30
_ANSWERS = {  # of torch.cuda
    "is_available": True,
    "device_count": 1,
    "current_device": 0,
    "get_device_name": "Faked device",
    "get_device_capability": (8, 0),
    "get_device_properties": SimpleNamespace(name="Faked device", total_memory=_MEMORY, major=8, minor=0),
    "mem_get_info": (_MEMORY, _MEMORY),
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "get_rng_state": torch.zeros(1, dtype=torch.uint8),  # the device draws from the CPU's generator
    "get_rng_state_all": [],
    **dict.fromkeys(["_lazy_init", "set_device", "synchronize", "empty_cache", "set_rng_state", "set_rng_state_all"]),
}


@contextmanager
def fake_cuda():
    """The device exists inside the block, and in the threads that start there. Other processes do not have it."""
    start = threading.Thread.start

    def start_with_device(thread):
        run = thread.run

        def run_with_device():
            with _Device():
                run()

        thread.run = run_with_device
        start(thread)

    with ExitStack() as stack:
        for name, answer in _ANSWERS.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, lambda *_, answer=answer, **__: answer))
        for name in ("Stream", "Event", "stream", "current_stream", "default_stream", "device"):
            stack.enter_context(mock.patch.object(torch.cuda, name, _Queue))
        stack.enter_context(mock.patch.object(torch._C, "_cuda_clearCublasWorkspaces", lambda: None, create=True))
        stack.enter_context(mock.patch.object(torch.accelerator, "is_available", lambda: False))
        stack.enter_context(mock.patch.object(threading.Thread, "start", start_with_device))
        stack.enter_context(_Device())
        stack.callback(_ON_DEVICE.clear)
        stack.callback(_PINNED.clear)
        yield
