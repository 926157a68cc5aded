"""The command that starts this Python inside bubblewrap."""

import functools
import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

from rl4text.errors import UsageError

PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
PACKAGES = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
MAX_FILE_BYTES = 64 << 20

_NOBODY = 65534
_SYSTEM = (
    *("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib"),
    *("/etc/alternatives", "/etc/ld.so.cache", "/usr/share/zoneinfo"),
)
"""Not all of /usr, where containers often keep the project."""
_OFF = "To run the model's code with your own permissions instead, set sandbox to false."


def command() -> list[str]:
    """What goes before Python's own command. Raises `UsageError` where no sandbox can be made."""
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        raise UsageError(
            "The model's code runs in bubblewrap, a sandbox for Linux, which is not installed. "
            f"Run: apt-get install bubblewrap (or dnf install bubblewrap). {_OFF}"
        )
    return _first_that_works(bwrap)


@functools.cache
def _first_that_works(bwrap: str) -> list[str]:
    sandbox = _sandbox(bwrap)
    problems = []
    for launcher in _launchers(bwrap):
        trial = [*launcher, *sandbox, PYTHON, "-S", "-c", "import ctypes"]
        result = subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True, env={}, start_new_session=True)
        if result.returncode == 0:
            return [*launcher, *sandbox]
        problems.append(result.stderr.decode(errors="replace").strip())
    raise UsageError(
        f"bubblewrap cannot make a sandbox here: {'; '.join(dict.fromkeys(problems))}\n"
        f"It needs user namespaces, which a container's or AppArmor's profile may forbid. {_OFF}"
    )


def _sandbox(bwrap: str) -> list[str]:
    has_size = "--size" in subprocess.run([bwrap, "--help"], capture_output=True, text=True).stdout
    scratch = [*(["--size", str(MAX_FILE_BYTES)] if has_size else []), "--tmpfs"]
    return [
        # As process 1, our program takes no signal from the model's code, and its end is the end of all the rest.
        *(bwrap, "--unshare-all", "--unshare-user", "--as-pid-1", "--die-with-parent", "--cap-drop", "ALL"),
        *("--hostname", "sandbox", "--dev", "/dev", *scratch, "/dev/shm", *scratch, "/tmp", *_read_only()),
        *("--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp", "--"),
    ]


def _launchers(bwrap: str) -> list[list[str]]:
    """Ways to start bubblewrap. The kernel never limits root's processes, so root starts it as nobody."""
    if not _is_root():
        return [[]]
    setpriv = shutil.which("setpriv")
    if setpriv is None:
        raise UsageError(f"As root, the sandbox needs setpriv. Run: apt-get install util-linux. {_OFF}")
    as_nobody = [setpriv, f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups", "--"]
    # Python may lie under /root, which nobody cannot enter. An outer bubblewrap then opens a way to it.
    outer = [
        *(bwrap, "--unshare-pid", "--die-with-parent", "--dev", "/dev", "--proc", "/proc", "--dir", "/tmp"),
        *(*_read_only(bwrap, setpriv), "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--"),
    ]
    return [as_nobody, [*outer, *as_nobody]]


def _is_root() -> bool:
    """A user who only appears as root, in a namespace with no other user, is limited like any other."""
    return os.getuid() == 0 and int(Path("/proc/self/uid_map").read_text().split()[-1]) > 1


def _read_only(*programs: str) -> list[str]:
    """The system's programs and libraries, and Python's. A whole prefix could be the user's home or project."""
    libraries = [f"{prefix}/{sys.platlibdir}" for prefix in (Path(PYTHON).parents[1], sys.base_prefix)]
    paths = {Path(path) for path in (*_SYSTEM, PYTHON, *libraries, *PACKAGES, *programs) if os.access(path, os.F_OK)}
    outermost = sorted(path for path in paths if paths.isdisjoint(path.parents))
    # Left to bubblewrap, the folders on the way would be closed to other users.
    folders = sorted({parent for path in outermost for parent in path.parents[:-1]})
    return [
        *(word for folder in folders for word in ("--dir", str(folder))),
        *(word for path in outermost for word in ("--ro-bind", str(path), str(path))),
    ]
