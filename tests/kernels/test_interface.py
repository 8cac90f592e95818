"""The kernels' numbers are those of XLA's header, and a change to it is noticed."""

import re

import jax
import pytest

from jaxopt_pd._kernels.compiled import interface
from tests.kernels.headers import change_the_header

FIELD = "_XLA_FFI_API_STRUCT_FIELD(XLA_FFI_{});"


def misfit_in(folder, monkeypatch):
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(folder))
    return interface.misfit()


def test_the_numbers_fit_the_header_of_this_jaxlib():
    assert interface.misfit() is None


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("XLA_FFI_Args args;", "int a; XLA_FFI_Args args;", None),  # It fills a gap.
        (FIELD.format("RunId_Get"), FIELD.format("New") + FIELD.format("Newer"), None),
        ("XLA_FFI_Rets rets;", "int a; XLA_FFI_Rets rets;", "15.0 for CallFrame.rets"),
        (FIELD.format("State_Set"), "", "16.0 for Api.ThreadPool_Schedule"),
        ("int64_t rank;", "int rank;", "Buffer.rank has 4 bytes"),
        ("int64_t rank;", "int64_t a[2]; int64_t rank;", r"the member int64_t a\[2\]"),
        ("int64_t* dims;", "int64_t* shape;", "could not be read.*dims"),
        ("int64_t* num_threads;", "int64_t* num_threads; int a;", "36 for ThreadPool"),
        ("EXHAUSTED = 8", "EXHAUSTED = 80", "80 for Error_Code_RESOURCE_EXHAUSTED"),
    ],
)
def test_only_a_change_that_matters_is_a_misfit(
    tmp_path, monkeypatch, old, new, message
):
    change_the_header(tmp_path, old, new)
    misfit = misfit_in(tmp_path, monkeypatch)
    assert re.search(message, misfit) if message else misfit is None


def test_a_missing_header_is_a_misfit(tmp_path, monkeypatch):
    assert "FileNotFoundError" in misfit_in(tmp_path, monkeypatch)
