"""The parts of the tile-flash pass: where data lies, hooks on tiles, and the programs themselves."""
