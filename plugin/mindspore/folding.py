"""Lets one function behave differently in PyNative mode and while MindSpore compiles it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mindspore import ops
from mindspore.common.dtype import TensorType


class Traced(NamedTuple):
    """A tensor in a graph. An unknown size is -1."""

    place: int  # among the arguments
    shape: tuple[int, ...]
    dtype: Any


class Folded(ops.PrimitiveWithInfer):
    """Calls `now` in PyNative mode. In a graph the compiler calls `compiling`, and keeps its result as a constant.

    Unlike ops.constexpr, it tells that function its tensors' shapes and dtypes.
    """

    def __init__(self, name: str, now: Callable[..., Any], compiling: Callable[..., Any]) -> None:
        super().__init__(name)
        self.set_const_prim(True)
        self.add_prim_attr("constexpr_prim", True)
        self.now, self.compiling = now, compiling

    def __call__(self, *args: Any) -> Any:
        return self.now(*args)

    def __infer__(self, *abstracts: dict[str, Any]) -> dict[str, Any]:
        args = [
            Traced(place, tuple(each["shape"]), each["dtype"].element_type())
            if isinstance(each["dtype"], TensorType)
            else each["value"]
            for place, each in enumerate(abstracts)
        ]
        return {"dtype": None, "shape": None, "value": self.compiling(*args)}
