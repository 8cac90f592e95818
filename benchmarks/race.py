"""Timing contenders in turns. Each lives in a process of its own."""

import contextlib
import dataclasses
import functools
import importlib
import itertools
import multiprocessing
import os
import pathlib
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from benchmarks.workloads import BATCHES, sample

ROUNDS, TURN_SECONDS = 15, 0.12


class Contender(NamedTuple):
    """How to build a `Runner`.

    Attributes:
        function: `"module.function"`, within this package.
        settings: Its arguments.
        is_peer: Whether it is another library's.
        is_plain: Whether ours runs without the CPU kernels.
        checkout: Another checkout, from which to import `jaxopt_pd`.
    """

    function: str
    settings: dict[str, Any]
    is_peer: bool = False
    is_plain: bool = False
    checkout: pathlib.Path | None = None


@dataclasses.dataclass
class Runner:
    """What a contender's function returns.

    Attributes:
        step: Trains on a batch, by number, and waits for the result.
        weights: Gives the tables, for contenders that are checked against each other.
        variants: Switches between settings, of which the fastest is timed.
        compiled: Gives the step as JAX compiled it.
        prepare: Runs before each step, and is not timed.
    """

    step: Callable[[int], Any]
    weights: Callable[[], Sequence[Any]] | None = None
    variants: tuple[Callable[[], Any], ...] = ()
    compiled: Callable[[], Any] | None = None
    prepare: Callable[[], Any] = lambda: None


@dataclasses.dataclass
class Result:
    """Of one contender: the median time of a step in each round, and its set-up."""

    name: str
    milliseconds: list[float]
    first_step_seconds: float
    peak_megabytes: float
    temporary_megabytes: float | None


def _peak_megabytes() -> float:
    # Not getrusage, whose peak a child inherits from its parent.
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


# The state of a worker process.
_worker: dict[str, Any] = {"steps": itertools.count()}


def _import_from(checkout: pathlib.Path) -> None:
    sys.path.insert(0, str(checkout))
    found = pathlib.Path(importlib.import_module("jaxopt_pd").__path__[0])
    if found != checkout / "jaxopt_pd":
        raise ImportError(f"jaxopt_pd must come from {checkout}, got {found}.")


def _start(contender: Contender, checked_steps: int) -> Any:
    if contender.is_plain:
        os.environ["JAXOPT_PD_KERNELS"] = "0"
    if contender.checkout:
        _import_from(contender.checkout)
    module, name = contender.function.split(".")
    build = getattr(importlib.import_module(f"benchmarks.{module}"), name)
    _worker["imports"] = _peak_megabytes()
    runner = _worker["runner"] = build(**contender.settings)
    first = _turn(0) / 1000
    for _ in range(checked_steps - 1):
        _turn(0)
    weights = sample(runner.weights()) if checked_steps and runner.weights else None
    if runner.variants:
        min(runner.variants, key=lambda choose: (choose(), _turn(0.5))[1])()
    _turn(0.5)
    return first, weights


def _turn(seconds: float) -> float:
    times: list[float] = []
    while not times or sum(times) < seconds:
        _worker["runner"].prepare()
        start = time.perf_counter()
        _worker["runner"].step(next(_worker["steps"]) % BATCHES)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def _memory() -> tuple[float, float | None]:
    peak, compiled = _peak_megabytes() - _worker["imports"], _worker["runner"].compiled
    return peak, compiled and compiled().memory_analysis().temp_size_in_bytes / 2**20


def race(
    contenders: dict[str, Contender], checked_steps: int = 0, rounds: int = ROUNDS
) -> list[Result]:
    """Times the contenders, once their weights have agreed."""
    new_process = functools.partial(
        ProcessPoolExecutor, 1, multiprocessing.get_context("spawn")
    )
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(new_process()) for _ in contenders]
        started = [
            worker.submit(_start, contender, checked_steps).result()
            for worker, contender in zip(workers, contenders.values(), strict=True)
        ]
        checked = [weights for _, weights in started if weights is not None]
        for weights in checked[1:]:
            np.testing.assert_allclose(weights, checked[0], rtol=1e-3, atol=1e-5)
        times: list[list[float]] = [[] for _ in workers]
        for _, i in itertools.product(range(rounds), range(len(workers))):
            time.sleep(0.03)  # The last contender's threads spin for a while.
            times[i].append(workers[i].submit(_turn, TURN_SECONDS).result())
        return [
            Result(name, times[i], started[i][0], *workers[i].submit(_memory).result())
            for i, name in enumerate(contenders)
        ]
