"""What `vectorize` emits with: loop nests, matmuls and copies."""
