"""Deals seeds out to worker processes, so that a crash or a hang is one more finding, and counts what they report."""

import multiprocessing
import signal
import sys
import time
import traceback
from collections import Counter
from dataclasses import dataclass, replace
from multiprocessing.connection import wait

import click

from attncc.core.errors import ArgumentError, ArgumentTypeError, IRError, TraceError
from attncc.targets import TARGET_NAMES

from .options import STEPS
from .shapes import FORMS, Scope
from .trial import Verdict, draw, judge

HUNG_SECONDS = 300


def work(pipe, simulated):
    """Answers each case with its verdict, a refusal or a traceback. A GPU's errors are sticky, so those end it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while True:
        scope, seed, number = pipe.recv()
        try:
            pipe.send(("ran", judge(scope, simulated, seed, number)))
        except (ArgumentError, ArgumentTypeError, IRError, TraceError) as error:
            pipe.send(("refused", str(error)))
        except Exception:
            pipe.send(("crashed", traceback.format_exc(limit=-2)))
            return


@dataclass
class Worker:
    process: multiprocessing.Process
    pipe: object
    case: tuple = ()
    since: float = 0


class Campaign:
    def __init__(self, scopes, simulated, seeds, numbers):
        self.scopes, self.simulated, self.seeds, self.numbers = scopes, simulated, iter(seeds), numbers
        self.workers, self.counts, self.kernels, self.tags = [], Counter(), {}, Counter()

    def command(self, scope, seed, number):
        return scope.command(self.simulated, seed, number)

    def start_worker(self):
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        worker = Worker(context.Process(target=work, args=(theirs, self.simulated), daemon=True), ours)
        worker.process.start()
        theirs.close()
        self.workers.append(worker)
        self.assign(worker, same_seed=False)

    def assign(self, worker, same_seed):
        if same_seed and worker.case[2] + 1 in self.numbers:
            worker.case = (*worker.case[:2], worker.case[2] + 1)
        elif (seed := next(self.seeds, None)) is not None:
            worker.case = self.scopes[seed % len(self.scopes)], seed, self.numbers.start
        else:
            return self.stop(worker)
        worker.since = time.monotonic()
        return worker.pipe.send(worker.case)

    def stop(self, worker):
        worker.process.kill()
        worker.process.join()
        self.workers.remove(worker)

    def record(self, worker, outcome, detail):
        """A seed is left at its first finding, since its other cases would only repeat that."""
        if isinstance(detail, Verdict):
            self.counts["cases"] += 1
            self.kernels.setdefault(worker.case[1], detail.kernel)
            self.tags.update(detail.tags)
            detail = "; ".join(detail.faults)
        if detail:
            self.counts["refusals" if outcome == "refused" else "failures"] += 1
            click.echo(f"{'REFUSED' if outcome == 'refused' else 'FAILED'} {self.command(*worker.case)}\n    {detail}")
        if outcome == "crashed":
            self.stop(worker)
            self.start_worker()
        else:
            self.assign(worker, same_seed=not detail)

    def run(self, workers, seconds):
        end = time.monotonic() + seconds
        for _ in range(workers):
            self.start_worker()
        while self.workers and time.monotonic() < end:
            ready = wait([worker.pipe for worker in self.workers], min(end - time.monotonic(), 1))
            for worker in list(self.workers):
                if worker.pipe in ready:
                    self.record(worker, *self.answer(worker))
                elif time.monotonic() - worker.since > HUNG_SECONDS:
                    self.record(worker, "crashed", f"no answer in {HUNG_SECONDS} s")

    def answer(self, worker):
        try:
            return worker.pipe.recv()
        except (EOFError, ConnectionError):
            worker.process.join()
            return "crashed", f"the process ended with status {worker.process.exitcode}"

    def finish(self):
        for worker in list(self.workers):
            click.echo(f"cut short after {time.monotonic() - worker.since:.0f} s: {self.command(*worker.case)}")
            self.stop(worker)
        counts = self.counts
        click.echo(
            f"{'simulated' if self.simulated else ' '.join(x.target for x in self.scopes)}: {counts['cases']} cases, "
            f"{len(set(self.kernels.values()))} kernels, {counts['refusals']} refusals, {counts['failures']} failures"
            + "".join(f"; {count} {tag}" for tag, count in sorted(self.tags.items()))
        )


def span(text):
    first, _, stop = text.partition(":")
    return range(int(first), int(stop) if stop else int(first) + 1)


def listed(kind):
    return lambda context, parameter, text: tuple(kind.convert(x, parameter, context) for x in text.split(",") if x)


@click.command()
@click.argument("targets", nargs=-1)
@click.option("--simulate", is_flag=True, help="Run in the simulator; without TARGETS, for every GPU target.")
@click.option("--torch", is_flag=True, help="Call the public PyTorch functions, on the CPU's or CUDA's tensors.")
@click.option("--seeds", type=span, default="0:20", metavar="FIRST[:STOP]", help="Each seed is a kernel.")
@click.option("--cases", type=span, default="0:20", metavar="FIRST[:STOP]", help="The cases to run for each kernel.")
@click.option("--workers", type=click.IntRange(1), default=1, help="Processes.")
@click.option("--seconds", type=float, default=float("inf"), help="Stop after this long.")
@click.option("--small", is_flag=True, help="Small shapes, as the simulator always gets.")
@click.option("--direction", type=click.Choice(["forward", "backward"]))
@click.option("--types", default="", callback=listed(click.STRING), help="Only these types of q, as in bf16,f16.")
@click.option("--heads", default="", callback=listed(click.INT), help="Only these head sizes, as in 64,128.")
@click.option("--keys-over", type=click.IntRange(0, 1024), default=0, help="Only classes with more keys, as in 1024.")
@click.option(
    "--without",
    default="",
    callback=listed(click.Choice([*STEPS, *FORMS, "descales", "misalignment", "huge_scores"])),
    help="Options to leave out, to shrink a failure, as in bias,lengths,pages,misalignment.",
)
@click.option("--show", is_flag=True, help="Print each kernel's first case.")
def main(targets, simulate, seeds, cases, workers, seconds, small, show, **narrowed):
    """Checks random cases against the reference. Seeds take TARGETS in turn; the default is the CPU."""
    if narrowed["torch"] and (simulate or small or narrowed["without"]):
        raise click.UsageError("--simulate, --small and --without are for graphs; they do not go with --torch")
    targets = targets or [name for name in TARGET_NAMES if (name != "cpu") == simulate]
    scopes = [replace(Scope(name, small or simulate), **narrowed) for name in targets]
    for seed in seeds if show else ():
        click.echo(draw(scopes[seed % len(scopes)], simulate, seed, cases.start))
    campaign = Campaign(scopes, simulate, seeds, cases)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        campaign.run(workers, seconds)
    finally:
        campaign.finish()
    sys.exit(bool(campaign.counts["failures"] or campaign.counts["refusals"]))
