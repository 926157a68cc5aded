"""How the machine's cores are shared out among workers."""

import multiprocessing
import os

import psutil

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_workers() -> int:
    """Each holds a copy of the reward's model, so there are few, with several threads each."""
    return max(1, min(cores() // 2, 4))


def own_cores() -> int:
    """Those that this process is to keep busy, and in a worker its share."""
    total = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(total)) if total.isdigit() else cores()


def thread_environment(n_workers: int) -> dict[str, str]:
    """Variables that give one of `n_workers` its share. The user's own `OMP_NUM_THREADS` is the total."""
    return dict.fromkeys(THREAD_VARIABLES, str(max(1, own_cores() // n_workers)))


def threads_in_foreign_worker() -> int | None:
    """This process's share, if it is a worker of SB3 or Gymnasium, which start theirs with no limit."""
    if not multiprocessing.current_process().daemon:
        return None
    commands = (process.info for process in psutil.process_iter(["ppid", "cmdline"]))
    siblings = [c for c in commands if c["ppid"] == os.getppid() and "resource_tracker" not in str(c["cmdline"])]
    return int(thread_environment(len(siblings))["OMP_NUM_THREADS"])
