"""Fused mixture-of-experts operators. Import `moefuse.torch` for them, and `moefuse.torchair` for GE graphs."""

from moefuse.graph_ops import ArgumentError, ArgumentTypeError

from .backends import use_backend

__all__ = ["ArgumentError", "ArgumentTypeError", "use_backend"]
