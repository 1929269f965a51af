"""The scheduled level on a GPU: layouts, shared-memory pipelines and warp partitions."""
