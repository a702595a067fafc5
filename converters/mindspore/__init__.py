"""Lowers the operators to MindSpore Custom primitives."""
