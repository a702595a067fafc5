"""The host side of the GE operator package: each definition as an OpDef with its shape and dtype inference."""

from .op_def import host_headers, host_source, placeholder_dtype

__all__ = ["host_headers", "host_source", "placeholder_dtype"]
