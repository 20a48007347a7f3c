import os
import subprocess
from pathlib import Path

from tests.support.programs import require_programs

PROJECT = Path(__file__).parents[2]
# Tests redirect the user's cache folder, but downloads should still be kept from one run to the next.
_DOWNLOADS = {"XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")}


def run(*command, cwd=None, variables=None):
    require_programs(command[0])
    environment = os.environ | _DOWNLOADS | (variables or {})
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, f"{done.stdout[-6000:]}\n{done.stderr[-3000:]}"
    return done.stdout
