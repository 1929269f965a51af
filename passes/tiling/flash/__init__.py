"""The parts of the tile-flash pass: start at `forward.py` or `backward.py`."""
