"""Passes on the graph: they fuse attention, and turn its options into scalar code."""
