"""Drivers that crash, hang or end the process never get to do so in the application's."""

import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from litekiln.opencl import trial
from litekiln.opencl.discovery import discover
from litekiln.opencl.vendors import installed_libraries
from tests.opencl.support import run_python

START_BACK_ENDS = """
import logging, os
from litekiln.opencl import binding
from litekiln.options import Options
from litekiln.partitioning.backends import Backends
logging.basicConfig()
before = dict(os.environ)
print(Backends(Options(backends=("GpuAcc", "CpuAcc"))).names[0], os.environ == before)
"""


def install_driver(folder, on_load="", on_listing=""):
    """Builds a driver that runs these C statements, and returns the variables under which it is loaded."""
    library = folder / "libfaulty.so"
    source = Path(__file__).with_name("faulty_driver.c")
    faults = [f"-DON_LOAD={on_load}", f"-DON_LISTING={on_listing}"]
    subprocess.run(["cc", "-shared", "-fPIC", *faults, source, "-o", library], check=True)
    (folder / "faulty.icd").write_text(f"{library}\n")
    return {"OCL_ICD_VENDORS": str(folder)}


@pytest.mark.parametrize(
    ("statements", "fault"),
    [
        ({"on_load": "raise(SIGSEGV)"}, "crashes (Segmentation fault)"),
        ({"on_listing": "exit(0)"}, "ends the process"),
        ({"on_listing": "atexit(abort)"}, "crashes (Aborted)"),
        ({}, None),
    ],
)
def test_a_trial_tells_how_a_driver_fails(tmp_path, statements, fault):
    assert trial.fatal_fault(install_driver(tmp_path, **statements)) == fault


def test_a_driver_that_hangs_is_given_up(tmp_path, monkeypatch):
    variables = install_driver(tmp_path, on_listing="pause()")
    start_child, children = trial._start_child, []

    def start_and_wait_for_output(variables):
        children.append(start_child(variables))
        select.select([children[0].stdout], [], [], 60)  # a busy machine may be slow to start it
        return children[0]

    monkeypatch.setattr(trial, "_start_child", start_and_wait_for_output)
    monkeypatch.setattr(trial, "TIMEOUT_SECONDS", 0.5)
    assert trial.fatal_fault(variables) == "does not answer in 0.5 s"
    assert children[0].wait(60) == -signal.SIGKILL


def test_a_host_that_is_no_python_is_not_run_again(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/true")
    assert trial.fatal_fault(install_driver(tmp_path, on_listing="abort()")) == "crashes (Aborted)"


def test_without_an_interpreter_no_driver_is_blamed(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "base_exec_prefix", str(tmp_path))
    assert trial.fatal_fault({}) is None


def test_the_next_back_end_takes_over_from_a_driver_that_aborts(tmp_path):
    output = run_python(START_BACK_ENDS, **install_driver(tmp_path, on_listing="abort()"))
    assert output.startswith("CpuAcc True\n")
    assert output.count("libfaulty.so crashes (Aborted); using CpuAcc") == 1


def test_a_sound_driver_is_used_beside_one_that_aborts(tmp_path):
    for number, library in enumerate(installed_libraries()):
        (tmp_path / f"sound{number}.icd").write_text(library)
    output = run_python(START_BACK_ENDS, **install_driver(tmp_path, on_load="abort()"))
    assert output.startswith("GpuAcc True\n")
    assert output.count(f"libfaulty.so crashes (Aborted); GpuAcc uses {discover().devices[0].name}") == 1


def test_info_names_a_driver_that_aborts(tmp_path):
    script = "from litekiln.cli.main import main; main(['info', '--json'])"
    report = json.loads(run_python(script, **install_driver(tmp_path, on_listing="abort()")))
    problem = f"the OpenCL driver {tmp_path / 'libfaulty.so'} crashes (Aborted)"
    assert report["opencl"] == {"devices": [], "problem": problem}


@pytest.mark.parametrize(
    ("variables", "libraries"),
    [
        ({}, ["liba.so", "libb.so"]),
        ({"OCL_ICD_VENDORS": "b.icd"}, ["libb.so"]),
        ({"OCL_ICD_VENDORS": "libmali.so"}, ["libmali.so"]),
        ({"OCL_ICD_FILENAMES": "libc.so:libb.so"}, ["libc.so", "libb.so", "liba.so"]),
    ],
)
def test_libraries_are_found_as_the_loader_finds_them(tmp_path, monkeypatch, variables, libraries):
    for name in "ab":
        (tmp_path / f"{name}.icd").write_text(f"lib{name}.so\n")
    monkeypatch.setattr(os, "environ", {"OPENCL_VENDOR_PATH": str(tmp_path), **variables})
    assert installed_libraries() == libraries
