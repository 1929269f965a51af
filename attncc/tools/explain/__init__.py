"""`attncc explain`: what the compiler made of a graph, and how fast that could be at best."""

from .report import explain

__all__ = ["explain"]
