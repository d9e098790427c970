"""From a kernel's named arguments to what its launcher takes.

A loop that asks each argument what it is would be a quarter of a call's Python. The annotations already
tell, so each kernel gets a function without a loop.
"""

import inspect
from collections.abc import Callable, Sequence

import triton.language as tl

_READ_TENSOR = """
    if {0} is None:
        {0}_address = {0}_kind = None
    else:
        last_tensor, {0}_address = {0}, {0}.data_ptr()
        {0}_kind = {0}.dtype, {0}_address & 15"""


def binder(parameters: Sequence[inspect.Parameter]) -> Callable[..., tuple]:
    """A function of the arguments by name. It returns what Triton would specialise on, the arguments with
    addresses in place of tensors, and one of the tensors."""
    body, kinds, raw = "", [], []
    for parameter in parameters:
        name, annotation = parameter.name, parameter.annotation
        if annotation is tl.constexpr:
            kinds.append(name)
            raw.append(name)
        elif isinstance(annotation, tl.dtype):
            raw.append(name)
        elif annotation is tl.tensor:
            body += _READ_TENSOR.format(name)
            kinds.append(f"{name}_kind")
            raw.append(f"{name}_address")
        else:  # a NamedTuple of tensors, and then an interned value
            *tensors, marked = (f"{name}__{field}" for field in annotation._fields)
            body += f"\n    {', '.join(tensors)}, {marked} = {name}" + "".join(
                map(_READ_TENSOR.format, tensors)
            )
            kinds += [*(f"{each}_kind" for each in tensors), f"id({marked})"]
            raw.append(f"({''.join(f'{each}_address, ' for each in tensors)}None)")
    heading = f"def bind(*, {', '.join(each.name for each in parameters)}):"
    namespace: dict[str, Callable[..., tuple]] = {}
    exec(f"{heading}{body}\n    return ({', '.join(kinds)},), ({', '.join(raw)},), last_tensor", namespace)
    return namespace["bind"]
