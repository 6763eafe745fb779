"""Compiler and operating-system support for the kernels and the store."""
