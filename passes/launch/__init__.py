"""Passes that wrap finished kernels in executables and a launch plan."""
