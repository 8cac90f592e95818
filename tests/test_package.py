import ast
import pathlib

import pytest

import jaxopt_pd as jpd

PACKAGE = pathlib.Path(jpd.__file__).parent
SHARED = {
    "_types": set(),
    "_checks": {"_types"},
    "_trees": set(),
    "_borrowed": set(),
    "_arrays": {"_borrowed"},
    "_xla": {"_checks", "_arrays"},
    "_chacha": set(),
    "_random": {"_arrays", "_chacha"},
}
# A layer may also import the shared modules, and what the layers in its row import.
LAYERS = {
    "_kernels": set(),
    "_rows": {"_kernels"},
    "_ids": {"_rows"},
    "_autodiff": {"_rows"},
    "_optim": {"_rows"},
    "_rules": {"_rows", "_optim"},
    "_renorm": {"_rows", "_optim"},
    "_ctr": {"_rows", "_optim", "_rules"},
    "privacy": {"_rows", "_ids", "_autodiff", "_optim"},
    "_training": {"_ctr", "privacy"},
    "_store": {"_training"},
    "paddle": {"_ctr", "_renorm", "privacy"},
}
PARTS = sorted(
    {
        file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for file in PACKAGE.rglob("*.py")
    }
    - {"__init__"}
)


def may_import(part):
    if part in ("demo", "nnx"):  # The public API alone.
        return set()
    if part in SHARED:
        return SHARED[part]
    return set(SHARED).union(LAYERS[part], *map(may_import, LAYERS[part]))


def imports(part):
    for file in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for node in ast.walk(ast.parse(file.read_text())):
            assert not getattr(node, "level", 0), f"{file} has a relative import"
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((prefix + alias.name).split(".") for alias in node.names)


def test_every_part_has_its_place():
    assert set(PARTS) == {*SHARED, *LAYERS, "demo", "nnx"}


@pytest.mark.parametrize("part", PARTS)
def test_imports_follow_the_layers(part):
    names = list(imports(part))
    assert names
    assert not [name for name in names if "_src" in name]
    ours = {name[1] for name in names if name[0] == "jaxopt_pd" and len(name) > 1}
    assert ours <= may_import(part) | {part}
