"""The models of ops and instructions, written from the vendors' manuals. They share nothing with the targets."""

# ruff: noqa: F401 (importing a model registers it)
from . import amd, cooperative, memory, ptx_matrix, ptx_memory, ptx_scalar, ptx_sync, ptx_tma, threads, values, wgmma
