"""The `ruda-np` command. Each module here without a leading underscore is one of its commands."""

from ruda_np.cli._app import main

__all__ = ["main"]
