"""`attncc targets`: what compiles and what runs here."""

from __future__ import annotations

import click

from attncc.core.errors import DeviceError


def _why_not(name: str) -> str | None:
    from attncc.compiler.builder import target_info
    from attncc.runtime.launchers import check_device
    from attncc.targets import find_target

    try:
        check_device(target_info(find_target(name)))
    except DeviceError as error:
        return str(error)
    return None


@click.command("targets")
def command() -> None:
    """Lists the targets. Each compiles on any machine; running one needs its device and driver."""
    from attncc.targets import TARGET_NAMES

    width, reasons = max(map(len, TARGET_NAMES)), list[str]()
    click.echo(f"{'target':{width}}  compiles  runs here")
    for name in TARGET_NAMES:
        reason = _why_not(name)
        if reason and reason not in reasons:
            reasons.append(reason)
        click.echo(f"{name:{width}}  yes       {f'no ({reasons.index(reason) + 1})' if reason else 'yes'}")
    for number, reason in enumerate(reasons, 1):
        click.echo(f"\n({number}) {reason}")
