"""The parent of the packages in the top-level kernels/ folder.

That folder has no __init__.py of its own: in a checkout, one would shadow Hugging Face's `kernels` package.
"""
