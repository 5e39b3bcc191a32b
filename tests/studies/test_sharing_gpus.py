"""Workers cannot see a simulated GPU, so a pool that works in this process stands in for them."""

from concurrent.futures import Future

import pytest
import torch
import toys
from simulated_gpu import simulated_gpu

import fedley
from fedley.executors.pool import Pool
from fedley.studies import runner
from fedley.training.hardware import fits_on_device

GB = 2**30
STUDY = {"data": toys.blobs([8, 8]), "model": "linear", "clients": 2, "rounds": 1, "reserve": 0, "quiet": True}


@pytest.fixture
def study(tmp_path, monkeypatch):
    """Gives the workers that each GPU got, and the GPU of each run that a worker took."""
    pools, taken = [], []

    class PoolHere(Pool):
        def start(self, workers):
            super().start(1)
            self.asked, self.gpus = workers - 1, set()
            pools.append(self)

        def share(self, value):
            return value

        def submit(self, function, *arguments):
            (future := Future()).set_result(function(*arguments))
            self.gpus.add(taken[-1])
            return future

    monkeypatch.setattr(runner, "Pool", PoolHere)
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)
    monkeypatch.setattr("fedley.report.pages.write_study_report", lambda _: None)

    def run(memory, count, **settings):
        with simulated_gpu(memory=memory, count=count):
            fedley.compare(out=tmp_path, **STUDY | {"seeds": 5, "workers": 16, "trainer": "eager"} | settings)
        configs = [fedley.Run(path.parent).config for path in tmp_path.glob("runs/*/summary.json")]
        assert [config["device"] for config in configs] == [settings.get("device", "auto")] * 5
        return {pool.gpus.pop(): pool.asked for pool in pools if len(pool.gpus) == 1}, taken

    return run


@pytest.mark.parametrize(
    ("memory", "count", "settings", "workers"),
    [
        (80 * GB, 1, {}, {0: 4}),
        (5 * GB, 2, {}, {0: 2, 1: 2}),
        (3 * GB, 1, {}, {}),
        (3 * GB, 1, {"gpu_share": 0.2}, {0: 5}),
        (80 * GB, 2, {"workers": 3}, {0: 2, 1: 1}),
        (80 * GB, 2, {"device": "cuda:1", "gpu_share": 0.5}, {1: 2}),
    ],
)
def test_runs_go_to_the_gpus_in_turn_as_far_as_they_fit(study, memory, count, settings, workers):
    found, taken = study(memory, count, **settings)
    assert found == workers
    assert len(taken) == (5 if workers else 0)
    assert taken[: len(workers)] == sorted(workers)


def test_a_larger_cohort_leaves_room_for_fewer_runs(study, monkeypatch):
    monkeypatch.setattr("fedley.training.stacked.bytes_a_client", lambda _: 8 * GB)
    assert study(80 * GB, 1)[0] == {0: 2}


@pytest.mark.slow
def test_real_workers_give_the_results_of_one_process(tmp_path, monkeypatch):
    settings = STUDY | {"seeds": 3, "trainer": "eager", "device": "cpu"}
    fedley.compare(out=tmp_path / "alone", workers=1, **settings)
    # PyTorch takes a negative index as no device.
    monkeypatch.setattr("fedley.studies.planner.gpu_places", lambda _: (-1, -2))
    monkeypatch.setattr(runner, "run_job", lambda *_: pytest.fail("a run stayed in this process"))
    fedley.compare(out=tmp_path / "shared", workers=2, **settings)
    alone, shared = ([*map(toys.results_in, sorted(tmp_path.glob(f"{name}/runs/*-*")))] for name in ("alone", "shared"))
    assert len(shared) == 3
    assert shared == alone


def test_data_stays_on_a_gpu_only_if_it_fits_the_runs_share():
    with simulated_gpu(memory=12 * GB) as gpu:
        assert [fits_on_device(gpu.device, 2 * GB, share) for share in (1, 0.25)] == [True, False]
