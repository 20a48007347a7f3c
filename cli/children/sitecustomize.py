"""Python imports this as it starts in any process below `litekiln exec`, which puts it on PYTHONPATH.

That may be another Python than litekiln's own, with no litekiln in it, and it must then start as usual.
"""

import contextlib
import os
import sys


def _import_the_module_that_this_hides() -> None:
    """A system or an environment may have a `sitecustomize` of its own, further along the path."""
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    this = sys.modules.pop("sitecustomize")
    try:
        with contextlib.suppress(ImportError):
            __import__("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", this)


def _intercept() -> None:
    with contextlib.suppress(ImportError):
        from litekiln.cli.interception import intercept_as_parent_asks

        intercept_as_parent_asks()


if __name__ == "sitecustomize":
    try:
        _import_the_module_that_this_hides()  # first, since it may be what makes litekiln importable
    finally:
        _intercept()
