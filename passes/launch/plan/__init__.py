"""The parts that `build-launch` writes."""
