"""Code generation for `distribute`: a thread's fragments, memory accesses and instructions."""
