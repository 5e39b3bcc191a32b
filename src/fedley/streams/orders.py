"""The order in which each client meets the tasks."""

import numpy as np
from numpy.typing import NDArray

from fedley.core.randomness import frozen_rng

Tasks = tuple[tuple[int, ...], ...]


def draw_orders(seed: int, clients: int, tasks: int, rho: float, stages: int | None = None) -> NDArray[np.int64]:
    """Client × stage. With more stages than tasks, a client passes through the tasks again, in a fresh order."""
    stages = stages or tasks
    keys = [(seed, "orders"), *((seed, "orders", start) for start in range(tasks, stages, tasks))]
    passes = [noisy_sort(frozen_rng(*key).random_sample((clients, tasks)), rho) for key in keys]
    return np.concatenate(passes, axis=1)[:, :stages]


def noisy_sort(noise: NDArray[np.float64], rho: float) -> NDArray[np.int64]:
    """Sort each client's tasks by (1 − ρ)·t + ρ·T·u: the shared order at ρ = 0, a random one at ρ = 1."""
    tasks = noise.shape[1]
    return np.argsort((1 - rho) * np.arange(tasks) + rho * tasks * noise, axis=1, kind="stable")


def order_distance(orders: NDArray[np.int64]) -> float | None:
    """The mean Kendall distance from the shared order: the share of task pairs met in reverse."""
    clients, tasks = orders.shape
    if tasks < 2:
        return None
    reversed_pairs = sum(int((orders[:, :-gap] > orders[:, gap:]).sum()) for gap in range(1, tasks))
    return reversed_pairs / int(clients * tasks * (tasks - 1) // 2)
