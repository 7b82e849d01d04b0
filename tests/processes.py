"""Real processes that can be killed, forked from one that has only imported the backend."""

import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing import connection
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


def free_ports(count):
    with contextlib.ExitStack() as stack:
        address = ("127.0.0.1", 0)
        servers = [stack.enter_context(socket.create_server(address)) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def forget_proxies():
    """gRPC would send even loopback's traffic to one."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]


def run_on_jax(function, *arguments, count=2, devices=1):
    """The exit codes of `count` connected JAX processes, which each have so many CPU devices.

    Once one fails, the others are killed, as a scheduler would do, and their code is None.
    """
    address = f"127.0.0.1:{free_ports(1)[0]}"
    started = [
        start(_join_jax, address, count, index, devices, function, arguments)
        for index in range(count)
    ]
    deadline = time.monotonic() + _PATIENCE
    try:
        while None in (codes := [each.exitcode for each in started]) and not any(codes):
            assert time.monotonic() < deadline
            connection.wait([each.sentinel for each in started if each.exitcode is None], 1)
        return codes
    finally:
        for process in started:
            process.kill()
            process.join()


def _join_jax(address, count, index, devices, function, arguments):
    import jax
    from jaxlib import _jax

    forget_proxies()
    jax.config.update("jax_num_cpu_devices", devices)
    # Gloo would listen on the address of the host's name.
    make = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = lambda **options: make(hostname="127.0.0.1", **options)
    options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(address, count, index, **options)
    try:
        function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # A normal exit would wait for the others.
    jax.distributed.shutdown()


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
