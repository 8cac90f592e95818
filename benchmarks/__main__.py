"""Races jaxopt_pd against its peers, and prints Markdown tables."""

import argparse
import importlib.metadata
import os
import pathlib
import platform
import re

from benchmarks import cases, race, report

PACKAGES = (
    "jax ",
    "numba",
    "jax_privacy",
    "optax",
    "torch",
    "fbgemm",
    "tensorflow",
    "opacus",
)


def peers_on(platform: str) -> tuple[str, ...]:
    """The modules whose peers run there. A card does not race against a CPU."""
    if platform == "cpu":
        return "in_jax", "in_torch", "in_fbgemm", "in_tensorflow", "raw_ids"
    import torch

    return ("in_jax", "in_torch") if torch.cuda.is_available() else ("in_jax",)


def main() -> None:
    suites = cases.SUITES | cases.ON_REQUEST
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(suites)}")
    parser.add_argument("--rounds", type=int, help="turns for each contender")
    parser.add_argument("--plot", type=pathlib.Path, help="a file for the rows suite")
    parser.add_argument(
        "--against",
        type=pathlib.Path,
        metavar="PATH",
        help="another checkout, with whose jaxopt_pd our contenders also run",
    )
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="the cases with TEXT in their title"
    )
    parser.add_argument("--no-peers", action="store_true", help="our contenders alone")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(suites):
        parser.error(f"suites must be among {list(suites)}, got {sorted(unknown)}")
    if options.against and not (options.against / "jaxopt_pd").is_dir():
        parser.error(f"--against must be a checkout, got {options.against}")
    chosen = {
        name: matches
        for name in options.suites or cases.SUITES
        if (matches := [case for case in suites[name]() if options.only in case.title])
    }
    if not chosen:
        parser.error(f"no case has {options.only!r} in its title")

    # Several processes share one GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import jax

    if "gpu" in chosen and jax.default_backend() != "gpu":
        parser.error("the gpu suite needs a GPU, and JAX finds none. Try tiny-gpu.")
    peers = () if options.no_peers else peers_on(jax.default_backend())
    installed = importlib.metadata.distributions()
    found = sorted(f"{d.name} {d.version}" for d in installed)
    print(", ".join(name for name in found if name.startswith(PACKAGES)))
    device = jax.devices()[0].device_kind
    info = pathlib.Path("/proc/cpuinfo").read_text()
    processor = re.findall(r"model name\s*: (.*)", info) or [platform.machine()]
    print(f"{processor[0]}, {os.cpu_count()} cores, JAX on {device}")
    for name, suite in chosen.items():
        print(f"\n## {name}\n\n{report.HEADER}")
        by_rows = {}
        for case in suite:
            contenders = case.entrants(peers, options.against)
            rounds = options.rounds or case.rounds
            results = race.race(contenders, case.checked_steps, rounds)
            print(report.lines(case.title, results), flush=True)
            by_rows[next(iter(contenders.values())).settings.get("rows")] = results
        if name == "rows" and options.plot:
            report.plot(by_rows, options.plot)


if __name__ == "__main__":
    main()
