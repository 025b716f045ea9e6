"""Finds the control groups that limit this process, as a container's do on Linux."""

from pathlib import Path, PurePosixPath


def group_folders(controller: str, root: str = "/") -> list[Path]:
    """Those of this process's groups and their parents that may hold a controller's limits."""
    try:
        lines = Path(root, "proc/self/cgroup").read_text().splitlines()
    except OSError:  # a system need not have control groups
        return []
    folders = []
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            # A container may see its own group at the top, under the name that it has outside.
            mount, group = Path(root, "sys/fs/cgroup", controllers), PurePosixPath(name.lstrip("/"))
            folders += [mount / each for each in (group, *group.parents)]
    return folders
