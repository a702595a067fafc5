"""Generators of the vector routines, in LLVM IR. Each is written once, for any vector width and dot instruction."""
