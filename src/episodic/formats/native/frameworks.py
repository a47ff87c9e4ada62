"""What a PyTorch or JAX checkpoint holds besides NumPy's arrays: tensors, keys and named tuples.

They load as what they were. Where their library is not installed, arrays load as NumPy's.
"""

from __future__ import annotations

import collections
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from episodic.primitives.arrays import Array
from episodic.primitives.checks import as_array


def is_tensor(value: Any) -> bool:
    """Whether it is an array of another library, or NumPy's with a dtype such as bfloat16."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.type.__module__ == "ml_dtypes"
    return hasattr(value, "__dlpack__") or _belongs_to("jax", "Array", value)


def _belongs_to(library: str, class_name: str, value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), class_name, ()))


def from_tensor(name: str, value: Any) -> tuple[Array, dict[str, Any]]:
    """An array of one of NumPy's own dtypes, and what `to_tensor` needs to turn it back.

    Other dtypes are stored as unsigned integers with the same bits.
    """
    if _belongs_to("torch", "Tensor", value):
        return _from_torch(name, value)
    about: dict[str, Any] = {"library": "numpy"}
    if _belongs_to("jax", "Array", value):
        import jax

        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            about = {"library": "jax", "key": str(jax.random.key_impl(value))}
            value = jax.random.key_data(value)
        else:
            about = {"library": "jax", "weak": bool(value.weak_type)}
    elif isinstance(value, np.generic):
        about["scalar"] = True
    array = as_array(name, value.cpu() if hasattr(value, "cpu") else value)
    if is_tensor(array):
        return array.view(f"u{array.itemsize}"), about | {"dtype": array.dtype.name}
    return array, about


def _from_torch(name: str, tensor: Any) -> tuple[Array, dict[str, Any]]:
    import torch

    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        raise TypeError(f"{name} is not a dense tensor, so it cannot be saved; make it one")
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    dtype = str(tensor.dtype).removeprefix("torch.")
    if hasattr(np, dtype) or dtype == "bool":
        return tensor.numpy(), {"library": "torch"}
    size = tensor.element_size()
    bits = tensor.view(getattr(torch, f"int{8 * size}")).numpy().view(f"u{size}")
    return bits, {"library": "torch", "dtype": dtype}


def to_tensor(array: Array, about: dict[str, Any]) -> Any:
    """The inverse of `from_tensor`. PyTorch's are on the CPU, and JAX's on its default device."""
    try:
        if about["library"] == "torch":
            return _to_torch(array, about.get("dtype"))
        if about["library"] == "jax":
            return _to_jax(array, about)
    except ModuleNotFoundError as error:
        if error.name != about["library"]:
            raise
    array = _with_dtype(array, about.get("dtype"))
    return array[()] if about.get("scalar") else array


def _to_torch(array: Array, dtype_name: str | None) -> Any:
    import torch

    if dtype_name is None:
        return torch.from_numpy(array)
    dtype = vars(torch).get(dtype_name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"it holds a tensor of {dtype_name!r}; upgrade PyTorch")
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)


def _to_jax(array: Array, about: dict[str, Any]) -> Any:
    import jax

    if "key" in about:
        return jax.random.wrap_key_data(array, impl=about["key"])
    array = _with_dtype(array, about.get("dtype"))
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return array  # JAX would narrow it to 32 bits
    if about["weak"] and not array.ndim:  # made from a Python number, whose dtype gives way
        weak = jax.numpy.asarray(array.item())
        if weak.dtype == array.dtype:
            return weak
    return jax.numpy.asarray(array)


def _with_dtype(bits: Array, dtype_name: str | None) -> Array:
    if dtype_name is None:
        return bits
    try:
        import ml_dtypes
    except ModuleNotFoundError as error:
        if dtype_name == "bfloat16":  # the upper half of a float32
            return np.asarray(bits.astype(np.uint32) << np.uint32(16)).view(np.float32)
        raise ModuleNotFoundError(
            f"the file holds an array of {dtype_name!r}; run pip install ml_dtypes", name=error.name
        ) from error
    dtype = vars(ml_dtypes).get(dtype_name)
    if not (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        raise ValueError(f"it holds an array of {dtype_name!r}; upgrade ml_dtypes")
    return bits.view(dtype)


# Named tuples


def is_named_tuple(value: Any) -> bool:
    """Our own do not count, so that no file depends on where we define them."""
    is_ours = type(value).__module__.startswith("episodic.")
    return isinstance(value, tuple) and hasattr(value, "_fields") and not is_ours


def to_named_tuple(module: str, name: str, entries: dict[str, Any]) -> tuple[Any, ...]:
    """An instance of that class, if the program has defined it, and else of one with the same
    name and fields. Nothing is imported, and none of the class's code is run."""
    fields = tuple(entries)
    defined = [
        kind
        for kind in _subclasses(tuple)
        if (kind.__module__, kind.__qualname__) == (module, name)
        and getattr(kind, "_fields", None) == fields
    ]
    return tuple.__new__(
        defined[-1] if defined else _stand_in(module, name, fields), entries.values()
    )


def _subclasses(base: type) -> Iterator[type]:
    kinds: list[type] = type.__subclasses__(base)
    for kind in kinds:
        yield kind
        yield from _subclasses(kind)


@functools.lru_cache(256)
def _stand_in(module: str, name: str, fields: tuple[str, ...]) -> type:
    kind = collections.namedtuple(name.rpartition(".")[2], fields, rename=True, module=module)  # type: ignore[misc]
    kind.__qualname__ = name
    return kind
