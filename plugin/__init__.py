"""Fused mixture-of-experts operators. Import `moefuse.torch` or `moefuse.mindspore` for them."""

from moefuse.graph_ops import ArgumentError, ArgumentTypeError
from moefuse.kernels.ascend import package

from .backends import use_backend

__all__ = ["ArgumentError", "ArgumentTypeError", "use_backend"]

package.announce()
