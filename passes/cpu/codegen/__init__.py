"""Code generators that `vectorize` uses: loop nests, matmuls and copies."""
