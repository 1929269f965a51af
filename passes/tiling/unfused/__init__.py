"""Tile programs that leave their results in memory: the nodes that no attention absorbed, and composite attention."""
