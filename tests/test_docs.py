"""Runs every example in the docstrings and the manual."""

import doctest
import importlib
import pathlib
import pkgutil
import re

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxopt_pd as jpd

ROOT = pathlib.Path(__file__).parent.parent
MODULES = [m.name for m in pkgutil.walk_packages(jpd.__path__, "jaxopt_pd.")]
DOCTESTS = [
    test
    for name in MODULES
    for test in doctest.DocTestFinder().find(importlib.import_module(name))
    if test.examples
]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
A_WHOLE_RUN = pytest.mark.slow, pytest.mark.optimized
PAGES = [
    pytest.param(page, marks=A_WHOLE_RUN if page.stem == "movielens" else ())
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text())
]


@pytest.mark.parametrize("test", DOCTESTS, ids=lambda test: test.name)
def test_docstring(test):
    test.globs = {"jax": jax, "jnp": jnp, "optax": optax, "jpd": jpd}
    assert not doctest.DocTestRunner().run(test).failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    """The blocks of a page are one program, which imports all that it uses."""
    monkeypatch.chdir(tmp_path)
    program = "\n".join(BLOCK.findall(page.read_text())).replace("epochs=6", "epochs=1")
    with jax.numpy_rank_promotion("allow"):
        exec(compile(program, page.name, "exec"), {})


@pytest.mark.parametrize("name", ["", ".privacy", ".paddle", ".demo", ".nnx"])
def test_each_public_name_is_documented(name):
    module = importlib.import_module(f"jaxopt_pd{name}")
    listed = (ROOT / "docs/api.md").read_text().splitlines()
    for member in set(module.__all__) - {"paddle", "privacy"}:
        assert getattr(module, member).__doc__
        assert f"::: {module.__name__}.{member}" in listed
