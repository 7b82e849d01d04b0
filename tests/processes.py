"""Real processes that can be killed, forked from one that has only imported TensorFlow."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tfp_bdl", "tests.methods"])

KILLED = -signal.SIGKILL
_PATIENCE = 600  # Seconds; only so that a hang cannot stop the suite for ever.


def start(function, *arguments):
    """`function` must be in a module that is not a test's."""
    process = _context.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


def finish(process):
    """The exit code."""
    process.join(_PATIENCE)
    code = process.exitcode
    process.kill()
    return code


def run(function, *arguments):
    return finish(start(function, *arguments))


def run_python(code, *arguments):
    """As `problems.run_python`, without its wait for imports: `tfp_bdl` is imported already."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        status = run(_execute, code, list(map(str, arguments)), outputs)
        return subprocess.CompletedProcess(code, status, *(path.read_text() for path in outputs))


def _execute(code, arguments, outputs):
    sys.argv = ["-c", *arguments]
    sys.stdout, sys.stderr = (path.open("w") for path in outputs)
    exec(code, {"__name__": "__main__"})


def die():
    os.kill(os.getpid(), signal.SIGKILL)
