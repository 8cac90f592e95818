"""XLA's header as a later jaxlib might ship it."""

import pathlib

import jax

NAME = "xla/ffi/api/c_api.h"


def change_the_header(folder, old, new):
    text = pathlib.Path(jax.ffi.include_dir(), NAME).read_text("utf-8")
    assert old in text
    (folder / NAME).parent.mkdir(parents=True)
    (folder / NAME).write_text(text.replace(old, new), "utf-8")
