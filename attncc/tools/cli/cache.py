"""`attncc cache`: the compiled variants on disk."""

from __future__ import annotations

import click


@click.command("cache")
@click.option("--clear", is_flag=True, help="Removes the cache's own files, and nothing else.")
def command(clear: bool) -> None:
    """Shows where the cache is (ATTNCC_CACHE_DIR) and how much it holds."""
    from attncc.runtime import cache

    if clear:
        cache.clear()
    sizes = [status.st_size for _, status in cache.all_files()]
    click.echo(f"folder:   {cache.directory()}")
    click.echo(f"variants: {len(cache.entries())}")
    click.echo(f"size:     {sum(sizes) / 2**20:.1f} MiB of at most {cache.MAX_DISK_BYTES >> 20} MiB")
