"""Trains a factorization machine to predict late flights."""

import argparse

from jaxopt_pd.demo import _private, _train


def main() -> None:
    parser = argparse.ArgumentParser("python -m jaxopt_pd.demo", description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--epochs", type=int, default=6, help="default: %(default)s")
    mode.add_argument(
        "--epsilon",
        type=float,
        help="train with differential privacy, at delta 1e-6 (needs the privacy extra)",
    )
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {options.epochs}")
    if options.epsilon is None:
        _train.train(options.epochs)
        return
    try:
        _private.train(options.epsilon)
    except (ImportError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
