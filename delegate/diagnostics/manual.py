"""Prints the option table as the page docs/options.md."""

from __future__ import annotations

from litekiln.options import TABLE

_PAGE = """\
# Options

Options are strings, given to `load_delegate`. An unknown key or a bad value fails the load with a message
that lists what is valid.

<!-- tested -->
```python
import litekiln
from ai_edge_litert.interpreter import Interpreter, load_delegate

options = {{"backends": "CpuAcc", "number-of-threads": "2", "exclude-operators": "SOFTMAX"}}
delegate = load_delegate(litekiln.library_path(), options)
interpreter = Interpreter("model.tflite", experimental_delegates=[delegate])
interpreter.allocate_tensors()
```

Each option is also a variable, such as `LITEKILN_NUMBER_OF_THREADS`, and a flag of the
[commands](commands.md), such as `--number-of-threads 2`. A passed option wins over its variable.
[armnn.md](armnn.md#formats) has the formats that the diagnostic options write.

This page is generated: `uv run python -m litekiln.diagnostics.manual > docs/options.md`.

| Option | Values | Default | Meaning |
|---|---|---|---|
{working}
## Accepted without effect

These are Arm NN's. Each loads with one warning.

| Option | Values | Why, and what to use |
|---|---|---|
{ignored}"""


def _shown(default: object) -> str:
    if isinstance(default, tuple):
        default = ",".join(default) or None
    if isinstance(default, bool):
        default = str(default).lower()
    return "" if default is None or callable(default) else f"`{default}`"


def page() -> str:
    working = ignored = ""
    for key, option in TABLE.items():
        row = option.metadata
        start = f"| `{key}` | {row['values'].description} |"
        if row["is_ignored"]:
            ignored += f"{start} {row['meaning']} |\n"
        else:
            working += f"{start} {_shown(row['default'])} | {row['meaning']} |\n"
    return _PAGE.format(working=working, ignored=ignored)


if __name__ == "__main__":
    print(page(), end="")
