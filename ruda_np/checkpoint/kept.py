"""The checkpoints that a run keeps besides its latest, and going back to one.

They share the latest's shards by hard links, so keeping one writes only a manifest. As in a save,
the manifest arrives last and leaves first, so a kill leaves each of them whole or absent.
"""

import json
import shutil
from pathlib import Path

from ruda_np.checkpoint import manifest as manifests
from ruda_np.checkpoint.run_folder import ABANDONED, RunFolder, kept_name
from ruda_np.checkpoint.run_state import RunState
from ruda_np.common import files


def clone(source: Path, target: Path) -> None:
    """Put a checkpoint in `target`, in place of any that is there."""
    manifests.read_manifest(source)  # or a damaged one would get a good checksum below
    content = json.loads((source / manifests.FILE_NAME).read_bytes())
    target.mkdir(parents=True, exist_ok=True)
    present = list(filter(None, (manifests.SHARD_NAME.fullmatch(p.name) for p in target.iterdir())))
    generation = max((int(name[1]) for name in present), default=0) + 1
    for rank, shard in enumerate(content["shards"]):
        old, shard["file"] = shard["file"], manifests.shard_name(generation, rank)
        files.link(source / old, target / shard["file"])
    with files.atomic_write(target / manifests.FILE_NAME) as file:
        file.write(manifests.seal(content))
    files.sync(target.parent)
    for name in present:
        (target / name[0]).unlink()


def state_of(folder: RunFolder, name: str | None = None) -> RunState | None:
    """That of a kept checkpoint or of the latest. None if it is missing or damaged."""
    try:
        return RunState.read(RunFolder(folder.path, name))
    except ValueError:
        return None


def starting_point(folder: RunFolder, resume_from: int | str | None) -> str | None:
    """The name of the kept checkpoint that a resume asks for, or None for the latest."""
    if resume_from is None:
        return None
    if RunFolder(folder.path, name := kept_name(resume_from)).has_checkpoint:
        return name
    others = {name: state.step for name in (None, "best") if (state := state_of(folder, name))}
    for other, step in others.items():
        if step == resume_from:
            return other
    found = [*map(str, sorted({*folder.kept_steps(), *others.values()})), *filter(None, others)]
    raise ValueError(
        f"`resume_from` is {resume_from}, but {folder.path} has "
        + (f"only these checkpoints: {', '.join(found)}" if found else "no checkpoint")
    )


def rewind(folder: RunFolder, step: int) -> Path | None:
    """Make the folder's chosen checkpoint, which is of `step`, its latest.

    The run as it was stays whole in a new folder inside this one, which is returned.
    """
    latest, best, place = state_of(folder), state_of(folder, "best"), None
    later = [folder.kept / kept_name(each) for each in folder.kept_steps() if each > step]
    later += [folder.kept / "best"] if best and best.step > step else []
    if later or not latest or latest.step != step:
        place = folder.unused_place(ABANDONED)
        with files.staged(place, folder.settings_file.name) as stage:
            for path in filter(Path.is_dir, (folder.latest, *later)):
                shutil.copytree(
                    path, stage / path.relative_to(folder.path), copy_function=files.link
                )
            if folder.architecture.is_dir():
                shutil.copytree(folder.architecture, stage / folder.architecture.name)
            logs = folder.settings_file, folder.metrics_file, *folder.event_files()
            for path in filter(Path.exists, logs):
                shutil.copyfile(path, stage / path.name)
        for path in folder.event_files():  # the new ones start from the metrics
            path.unlink()
    for path in later:
        folder.remove_checkpoint(path)
    clone(folder.checkpoint, folder.latest)
    folder.choose(None)
    return place
