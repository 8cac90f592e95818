"""What the notebooks' first cell asks of pip on each runtime."""

import json
import pathlib
import re
import shutil

import pytest

NOTEBOOKS = sorted(pathlib.Path(__file__).parents[2].glob("notebooks/*.ipynb"))
CELLS = ["".join(json.loads(p.read_text())["cells"][1]["source"]) for p in NOTEBOOKS]
INSTALLERS = [cell.partition("\nimport jax\n")[0] for cell in CELLS]
CUDA = {"jax-cuda12-plugin": "0.7.2"}


def definitions(notebook=0):
    cell = {}
    exec(INSTALLERS[notebook].partition("\nif not is_ready")[0], cell)
    return cell


def test_all_notebooks_install_alike():
    assert len(INSTALLERS) == 5
    assert len({re.sub("\nNEEDS = .*", "", cell) for cell in INSTALLERS}) == 1


@pytest.mark.parametrize("notebook", range(len(NOTEBOOKS)))
def test_a_notebook_installs_only_what_it_uses(notebook):
    cells = json.loads(NOTEBOOKS[notebook].read_text())["cells"][2:]
    code = "".join("".join(x["source"]) for x in cells if x["cell_type"] == "code")
    signs = {
        "dp-accounting": "privacy.plan",
        "flax": "import flax",
        "lmdb": "RowStore",
        "matplotlib": "import matplotlib",
        "orbax-checkpoint": r"import orbax|state\.save",
        "pyarrow": "take_changes",
        "tqdm": "from tqdm",
    }
    used = {name for name, sign in signs.items() if re.search(sign, code)}
    assert set(definitions(notebook)["NEEDS"]) == used | {"numba"}


def test_nothing_but_a_part_of_jax_may_be_downgraded():
    cell = definitions(2)
    installed = {"attrs": "25.3.0", "torch": "2.8.0+cu126"} | CUDA
    assert cell["floors"](installed).split() == ["attrs>=25.3.0", "torch>=2.8.0"]
    assert "dp-accounting" not in cell["requirements"](installed)


@pytest.mark.parametrize(
    ("installed", "has_card", "expected"),
    [
        ({}, False, "jax[]==0.10.2 flax==0.12.8"),
        ({"jax": "0.7.2"} | CUDA, True, "jax[cuda12]==0.10.2 flax==0.12.8"),
        ({"jax": "0.7.2"} | CUDA, False, "jax[cuda12-local]==0.10.2 flax==0.12.8"),
        ({"jax": "0.7.2", "libtpu": "0.0.21"}, False, "jax[tpu]==0.10.2 flax==0.12.8"),
        (
            {"jax": "0.11.1", "jax-cuda13-plugin": "0.11.1"},
            True,
            "jax[cuda13]==0.11.1 flax>=0.12",
        ),
    ],
)
def test_jax_flax_and_the_plugin_match(installed, has_card, expected, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: has_card)
    assert definitions()["requirements"](installed)[:2] == expected.split()


def test_a_part_that_is_missing_or_stale_is_installed():
    cell = definitions()
    whole = dict.fromkeys(["jaxopt-pd", "jaxlib", *cell["NEEDS"]], "0.10.2")
    assert cell["is_ready"](whole)
    assert not cell["is_ready"](whole | CUDA)
    assert not cell["is_ready"]({"jaxopt-pd": "0.1.0", "jaxlib": "0.10.2"})
    assert cell["SOURCE"] in cell["requirements"]({})
    assert cell["SOURCE"] not in cell["requirements"](whole)
