"""The command line, and the tools behind `explain` and `tune`."""
