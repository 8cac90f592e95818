"""Runs a notebook as a visitor to Colab would. `make colab` makes the environment."""

import pathlib
import sys
from importlib import metadata

import nbclient
import nbformat
from packaging.version import Version

path = pathlib.Path(sys.argv[1])


def run_all(*before):
    """In a new kernel. Gives the cells that ran, and the error that stopped them."""
    notebook = nbformat.read(path, 4)
    notebook.cells[:0] = map(nbformat.v4.new_code_cell, before)
    try:
        nbclient.execute(notebook, cwd=path.parent)
    except nbclient.exceptions.CellExecutionError as error:
        return notebook.cells, error
    return notebook.cells, None


def versions():
    return {d.name: Version(d.version) for d in metadata.distributions()}


before = versions()
assert metadata.version("jax") == "0.7.2"
_, error = run_all("import jax")
assert error and "Restarting" in error.evalue and "'jax'" in error.evalue, error

cells, error = run_all()
assert error is None, error
printed = "".join(output.get("text", "") for output in cells[1].outputs)
assert f"jax {metadata.version('jax')} on [" in printed, printed
assert "The CPU kernel" not in str(cells), "Numba failed to compile a kernel."
for name in ("jaxlib", "jax-cuda12-plugin", "jax-cuda12-pjrt"):
    assert metadata.version(name) == metadata.version("jax"), name
after = versions()
assert not [name for name in before if after[name] < before[name]], (before, after)
print(f"{path} ran after one restart.")
