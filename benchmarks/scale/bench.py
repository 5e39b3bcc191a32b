"""What a check works with: a scratch folder, a cache of its own, and made-up data."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import fedley_cli, process
from benchmarks.harness.fedley_cli import FedleyRun

CLASSES = 10
TEST_SAMPLES = 1000


@dataclass(frozen=True)
class Bench:
    folder: Path
    rounds_override: int | None

    def rounds(self, usual: int) -> int:
        return self.rounds_override or usual

    @property
    def cache(self) -> Path:
        return self.folder / "cache"

    @property
    def env(self) -> dict[str, str]:
        """Keeps made-up data out of the user's cache."""
        return {"FEDLEY_CACHE": str(self.cache)}

    def noise_file(self, samples: int, shape: tuple[int, ...]) -> Path:
        """An `.npz` of random bytes in equal classes, which Fedley has already read into its cache."""
        random = np.random.default_rng(0)
        arrays: dict[str, Any] = {}
        for split, size in (("train", samples), ("test", TEST_SAMPLES)):
            arrays[f"x_{split}"] = random.integers(256, size=(size, *shape), dtype=np.uint8)
            arrays[f"y_{split}"] = np.arange(size) % CLASSES
        path = self.folder / f"noise-{samples}.npz"
        np.savez(path, **arrays)
        fedley_cli.fill_cache(path, self.env)
        os.sync()  # or the kernel writes it out during a timed run
        return path

    def run_on_noise(self, out: Path, settings: Mapping[str, Any], watcher: process.Watcher | None = None) -> FedleyRun:
        # A low rate, since there is nothing to learn and a diverged run would end early.
        usual = {"model": "mlp", "alpha": "iid", "reserve": 0, "batch_size": 20, "lr": 0.001}
        return fedley_cli.run_into(out, {**usual, **settings}, watcher, self.env)
