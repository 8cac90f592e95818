import os
import re
import sys

import numpy as np
import pytest
from scipy import stats

from jaxopt_pd import demo
from jaxopt_pd.demo.__main__ import main


def test_the_data():
    splits = demo.load_flights(2**31 - 2)
    assert [len(late) for _, late in splits] == [229_144, 32_734, 65_468]
    assert len(np.unique(np.concatenate([ids for ids, _ in splits]))) == 10_250


def test_auc_is_the_mann_whitney_statistic():
    labels, scores = np.random.default_rng(0).integers(0, [[2], [5]], (2, 200))
    groups = scores[labels == 1], scores[labels == 0]
    expected = stats.mannwhitneyu(*groups).statistic / len(groups[0]) / len(groups[1])
    assert demo.auc(labels, scores) == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(("arguments", "least"), [([], 0.79), (["--epsilon=1"], 0.775)])
def test_it_reaches_its_auc(arguments, least, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo", *arguments])
    main()
    *lines, last_line = capsys.readouterr().out.splitlines()
    path = "plain JAX" if os.getenv("JAXOPT_PD_KERNELS") == "0" else "the CPU kernels"
    assert arguments or f"Running {path} on cpu" in lines
    assert float(re.match(r"test AUC (\S+), log loss", last_line)[1]) >= least


@pytest.mark.parametrize("argument", ["--epochs=0", "--epsilon=-1"])
def test_bad_arguments(argument, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo", argument])
    with pytest.raises(SystemExit):
        main()
    assert "must be" in capsys.readouterr().err
