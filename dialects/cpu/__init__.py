"""The scheduled level on a CPU: tiles in scratch memory."""
