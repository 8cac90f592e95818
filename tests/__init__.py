"""A package, so that it hides any `tests` that a dependency installs."""
