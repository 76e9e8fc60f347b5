"""Import an optional package, or say how to install it."""

import importlib
import json
import shlex
from typing import Any
from urllib.parse import unquote, urlparse


def import_extra(module: str, extra: str) -> Any:
    """The module, which the extra of that name provides."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"this needs {package}, which is not installed; run: {install_command(extra)}"
        ) from error


def install_command(extra: str) -> str:
    """The pip command for an extra. ruda-np is on no index, so it names where this copy is from."""
    from importlib.metadata import PackageNotFoundError, distribution

    try:
        origin = json.loads(distribution("ruda-np").read_text("direct_url.json") or "{}")
    except PackageNotFoundError:
        origin = {}
    if "url" not in origin:
        return f"pip install '.[{extra}]' (in a clone of ruda-np)"
    url = f"git+{origin['url']}" if "vcs_info" in origin else origin["url"]
    if origin.get("dir_info", {}).get("editable"):
        return f"pip install --editable {shlex.quote(f'{unquote(urlparse(url).path)}[{extra}]')}"
    return f"pip install {shlex.quote(f'ruda-np[{extra}] @ {url}')}"
