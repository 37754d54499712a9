"""Runs an example as the ranks of a job on loopback, and notes what each rank trains on.

The ranks get the variables that torchrun sets. They are forked from one server that has imported
the heavy libraries, which saves many seconds for each of them.
"""

import faulthandler
import json
import multiprocessing
import os
import runpy
import signal
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
PATIENCE = 100
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def _meeting_place():
    """Held here, as torchrun holds it, so that nothing can take the port before the ranks start."""
    listener = socket.create_server(("127.0.0.1", 0))
    return torch.distributed.TCPStore(
        *listener.getsockname(),
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def launch(script, *arguments, logs, ranks=2, kill_at=None):
    """Each rank's exit code and output, and for each step its ids and the sum of its weights.

    With ranks=None, the script runs alone. The last rank is killed with SIGKILL in the middle of
    its step number `kill_at`.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "lightning", "accelerate", __name__])
    logs.mkdir()
    store, processes = _meeting_place(), []
    for rank in range(ranks or 1):
        job = {
            "RANK": rank,
            "LOCAL_RANK": rank,
            "WORLD_SIZE": ranks,
            "LOCAL_WORLD_SIZE": ranks,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": store.port,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "OMP_NUM_THREADS": 1,
            **LOOPBACK,
        }
        command = [str(part) for part in (EXAMPLES / script, *arguments)]
        fatal_step = kill_at if rank + 1 == (ranks or 1) else None
        details = command, job if ranks else {}, logs / str(rank), fatal_step
        processes.append(context.Process(target=_run, args=details))
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
    results = [_result(process, logs / str(rank)) for rank, process in enumerate(processes)]
    assert kill_at or not any(each.code for each in results), "\n".join(e.out for e in results)
    return results


def _result(process, stem):
    steps = list(map(json.loads, stem.with_suffix(".steps").read_text().splitlines()))
    return SimpleNamespace(
        code=process.exitcode,
        out=stem.with_suffix(".out").read_text(),
        batches=[ids for ids, _ in steps],
        weights=[total for _, total in steps],
    )


def _run(command, job, stem, fatal_step):
    out, notes = stem.with_suffix(".out").open("w"), stem.with_suffix(".steps").open("w")
    for stream in (1, 2):
        os.dup2(out.fileno(), stream)
    faulthandler.dump_traceback_later(PATIENCE, exit=True)  # A rank that hangs says where.
    os.environ.update({name: str(value) for name, value in job.items()})
    torch.set_num_threads(1)
    # Workers of a fork server would be its children, and would not notice that their rank died.
    multiprocessing.set_start_method("fork", force=True)
    steps = 0

    def note(module, inputs):
        nonlocal steps
        if type(module).__name__ == "InferenceNetwork" and module.training:
            total = sum(weight.sum().item() for weight in module.parameters())
            print(json.dumps([inputs[0].ids, total]), file=notes, flush=True)
            steps += 1
            if steps == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)

    torch.nn.modules.module.register_module_forward_pre_hook(note)
    sys.argv, sys.path = command, [str(EXAMPLES), *sys.path]
    runpy.run_path(command[0], run_name="__main__")
