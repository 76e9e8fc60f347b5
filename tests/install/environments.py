"""Virtual environments that know nothing of the checkout."""

import os
import subprocess
import venv


def run(*command, cwd, env=None, status=0):
    """The output of a command that must end with that status."""
    done = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


class Environment:
    """With `shared`, it sees that environment's packages, and installs into its own folder."""

    def __init__(self, folder, shared=None):
        self.prefix, self.work = folder / "venv", folder / "work"
        self.bin = self.prefix / "bin"
        self.work.mkdir()
        venv.create(self.prefix, with_pip=shared is None, symlinks=True)
        (self.packages,) = self.prefix.glob("lib/python*/site-packages")
        if shared:
            (self.packages / "shared.pth").write_text(f"{shared.packages}\n")

    def run(self, *command, status=0, **variables):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PYTHON", "VIRTUAL_ENV", "MPI4PY_", "NUMBA_", "RUDA_NP_"))
        }
        return run(*command, cwd=self.work, env=inherited | variables, status=status)

    def pip(self, *arguments):
        return self.run(self.bin / "python", "-m", "pip", *arguments)

    def ruda_np(self, *arguments, **options):
        return self.run(self.bin / "ruda-np", *arguments, **options)
