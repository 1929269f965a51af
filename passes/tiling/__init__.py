"""Passes that turn a graph's nodes into kernels on tiles."""
