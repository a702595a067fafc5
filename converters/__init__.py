"""Lowering of the operators into frameworks' graphs."""
