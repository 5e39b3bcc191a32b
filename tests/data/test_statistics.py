"""What sites add up gives the pooled preprocessor, and holds no value of any one row."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from fedley.core.data_settings import DataSettings
from fedley.core.sums import sum_of
from fedley.data.fitting import Statistics, fit_target, learn, with_scaling
from fedley.data.histograms import find_spread, histograms
from fedley.data.load import Loader


def patients(rng, rows):
    frame = pd.DataFrame(
        {
            "age": rng.integers(20, 90, rows),
            "dose": rng.lognormal(0, 1.5, rows),
            "clock": 1e9 + rng.normal(size=rows),
            "rare": (rng.random(rows) < 0.3) * rng.normal(size=rows),
            "ward": rng.choice(["east", "west"], rows),
            "label": rng.normal(50, 9, rows),
        }
    )
    return frame.assign(dose=frame["dose"].mask(rng.random(rows) < 0.2))


def read(frame):
    settings = DataSettings()
    return Loader(settings, frame).rows()


def fitted_on(sites, answers=None):
    statistics = [Statistics(replace(rows), real=True) for rows in sites]

    def ask(query):
        found = [each.answer(query) for each in statistics]
        if answers is not None:
            answers.extend(found)
        return sum_of(found)

    return with_scaling(learn(sites[0].schema, ask), ask), fit_target(sites[0].target, ask)


@pytest.mark.parametrize("count", range(1, 9))
def test_merged_statistics_equal_pooled_ones(count):
    rng = np.random.default_rng(count)
    rows = read(patients(rng, 1200))
    # Sites differ in size and in age.
    order = np.argsort(rows.inputs.numbers[:, 0] + rng.normal(0, 10, len(rows)))
    cuts = np.sort(rng.choice(np.arange(60, 1200, 60), count - 1, replace=False))
    merged, target = fitted_on([rows.take(np.sort(part)) for part in np.split(order, cuts)])
    pooled, pooled_target = fitted_on([rows])

    assert merged.but(mean=(), std=()) == pooled.but(mean=(), std=())
    np.testing.assert_allclose([merged.mean, merged.std], [pooled.mean, pooled.std], rtol=1e-6, atol=1e-9)
    for key, value in pooled_target.document().items():
        assert target.document()[key] == (value if key in ("name", "outputs") else pytest.approx(value))
    inputs = merged.transform(rows.training.inputs, []).astype(np.float64)
    np.testing.assert_allclose([merged.mean, merged.std], [inputs.mean(0), inputs.std(0)], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("seed", range(20))
def test_a_median_from_histograms_lies_in_the_middle_of_the_values(seed):
    rng = np.random.default_rng(seed)
    draws = [rng.normal(size=501), rng.lognormal(0, 3, 501), rng.standard_cauchy(501), rng.exponential(size=501)]
    values = np.array(draws).T * 10.0 ** rng.integers(-9, 9, 4)
    values += values.std(axis=0) * rng.choice([0, 1, -1e6], 4)
    found = find_spread(4, lambda some, centres, widths: histograms(values[:, some], centres, widths))
    assert np.abs((values < found.medians).mean(axis=0) - 0.5).max() < 0.06


def test_two_wild_cells_at_one_site_hardly_move_the_scaling():
    frame = patients(np.random.default_rng(0), 600)
    clean, _ = fitted_on([read(frame)])
    frame.loc[read(frame).training.places[:2], "age"] = 9_999_999
    spoilt, _ = fitted_on([read(frame)])
    assert (spoilt.mean[0], spoilt.std[0]) == pytest.approx((clean.mean[0], clean.std[0]), rel=0.03)


def test_no_raw_value_and_no_rare_category_leaves_a_site():
    frame = patients(np.random.default_rng(0), 200)
    frame.loc[:3, "ward"] = "lighthouse"
    frame["test"] = [31.416, 27.18, *[np.nan] * 198]
    rows, answers = read(frame), []
    fitted, _ = fitted_on([rows], answers)
    sent = json.dumps([answers, fitted.model_dump()], default=np.ndarray.tolist)
    assert "lighthouse" not in sent
    assert "east" in sent
    numbers = []
    json.loads(sent, parse_float=lambda text: numbers.append(float(text)))
    raw = frame[["dose", "test", "label"]].to_numpy().ravel()
    assert not np.isclose(np.unique(numbers)[:, None], raw, rtol=1e-6, atol=0).any()
