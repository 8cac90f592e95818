import ast
import pathlib

import pytest

import jaxopt_pd as jpd

PACKAGE = pathlib.Path(jpd.__file__).parent
SHARED = {"_borrowed", "_checks", "_random", "_sparse"}
MAY_IMPORT = {
    "_checks": set(),
    "_random": set(),
    "_borrowed": set(),
    "_sparse": {"_borrowed", "_checks"},
    "_ids": {"_checks"},
    "_rules": SHARED,
    "_renorm": SHARED,
    "_ctr": SHARED | {"_rules"},
    "privacy": SHARED,
    "paddle": SHARED | {"_rules", "_ctr", "privacy"},
    "demo": set(),
}


def imports(part):
    for file in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/*.py")]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((prefix + alias.name).split(".") for alias in node.names)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_follow_the_layers(part):
    names = list(imports(part))
    assert names
    assert not [name for name in names if "_src" in name]
    ours = {name[1] for name in names if name[0] == "jaxopt_pd" and len(name) > 1}
    assert ours <= MAY_IMPORT[part] | {part}
