"""Finding backends, and keeping what they compile.

registry        backends by name, through entry points
numpy_backend   the reference backend
program_cache   compiled programs and calls, by signature
"""
