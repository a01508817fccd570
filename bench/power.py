"""The level and the power of `mmd_test` on simulated samples: `python bench/power.py`.

It prints the table of docs/two-sample.md. Each entry is the share of tests with p ≤ 0.05.
"""

import argparse
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from dstl_ops import mmd_test
from dstl_ops.kernels import Gaussian

# Draws so many rows, with the change or without it.
Draw = Callable[[Generator, int, bool], np.ndarray]


def shifted(rng: Generator, rows: int, is_changed: bool) -> np.ndarray:
    return rng.normal(0.13 * is_changed, 1, (rows, 20))


def shifted_further(rng: Generator, rows: int, is_changed: bool) -> np.ndarray:
    return rng.normal(0.15 * is_changed, 1, (rows, 20))


def wider(rng: Generator, rows: int, is_changed: bool) -> np.ndarray:
    return rng.normal(0, 1 + 0.08 * is_changed, (rows, 20))


def blobs(rng: Generator, rows: int, is_changed: bool) -> np.ndarray:
    correlation = 0.8 * is_changed
    noise = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], rows)
    return 10 * rng.integers(3, size=(rows, 2)) + noise


def one_cluster_widens(rng: Generator, rows: int, is_changed: bool) -> np.ndarray:
    cluster = rng.integers(4, size=rows)
    spread = np.where(is_changed & (cluster == 0), 1.4, 1)
    return 12 * np.eye(8)[cluster] + spread[:, None] * rng.normal(size=(rows, 8))


def tight_minority(rng: Generator, rows: int, is_changed: bool) -> np.ndarray:
    x = rng.normal(size=(rows, 10))
    return np.where(is_changed & (rng.random((rows, 1)) < 0.05), 0.5 + 0.05 * x, x)


def rounded(rng: Generator, rows: int, is_changed: bool) -> np.ndarray:
    x = rng.normal(size=(rows, 2))
    return np.round(2 * x) / 2 if is_changed else x


CHANGES: list[tuple[str, Draw, int, int]] = [
    ("20 means shift by 0.13", shifted, 250, 250),
    ("20 spreads grow by 8%", wider, 250, 250),
    ("Nine blobs become correlated", blobs, 300, 300),
    ("One of four clusters widens by 40%", one_cluster_widens, 250, 250),
    ("5% of the rows form a tight cluster", tight_minority, 300, 300),
    ("Two columns are rounded to 0.5", rounded, 250, 250),
    ("20 means shift by 0.15", shifted_further, 900, 43),
]


def alarms(
    draw: Draw, n: int, m: int, is_changed: bool, kernel: Gaussian | None, trials: int
) -> float:
    def is_alarm(seed: int) -> bool:
        rng = np.random.default_rng([seed, n])
        source, target = (x.astype("f4") for x in (draw(rng, n, False), draw(rng, m, is_changed)))
        return mmd_test(source, target, kernel=kernel, block=1, seed=seed).p_value <= 0.05

    return float(np.mean([is_alarm(seed) for seed in range(trials)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=400)
    trials, five = parser.parse_args().trials, Gaussian("median", (0.25, 0.5, 1, 2, 4))
    print("| change | rows | no change, default | five Gaussians alone | default |")
    print("|---|--:|--:|--:|--:|")
    for name, draw, n, m in CHANGES:
        settings = (False, None), (True, five), (True, None)
        shares = " | ".join(f"{alarms(draw, n, m, *x, trials):.2f}" for x in settings)
        print(f"| {name} | {n} + {m} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
