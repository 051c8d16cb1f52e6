"""Compiling a model's repeated layers once: fold the program, run passes, and unfold it."""
