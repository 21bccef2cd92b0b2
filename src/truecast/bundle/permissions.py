"""Give a replacement the permissions of the file or directory that it replaces."""

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path


def _copy_extended_attributes(source: Path, destination: Path) -> None:
    """Linux keeps ACLs in these. Some need privileges, and some file systems have none."""
    if sys.platform != "linux":
        return
    with suppress(OSError):
        names = set(os.listxattr(source))
        for name in names.union(os.listxattr(destination)):
            with suppress(OSError):
                if name in names:
                    os.setxattr(destination, name, os.getxattr(source, name))
                else:  # inherited from the parent of `destination`
                    os.removexattr(destination, name)


def copy_permissions(source: Path, destination: Path) -> None:
    """Copy the mode, and as far as this user may, the group, the owner and the ACLs."""
    status = source.stat()
    if sys.platform != "win32":
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(destination, owner, group)
    _copy_extended_attributes(source, destination)
    mode = stat.S_IMODE(status.st_mode)
    if destination.stat().st_gid != status.st_gid:  # another group gets only what everyone has
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with suppress(PermissionError):  # a file system without modes, such as FAT
        destination.chmod(mode)


def inherit_permissions(staging_directory: Path, output_directory: Path) -> None:
    """Give the staged files the permissions of files written directly to `output_directory`."""
    files = list(staging_directory.iterdir())
    copy_permissions(output_directory, staging_directory)
    # A moved file inherits neither a setgid directory's group nor its default ACL. A new one does.
    (template := staging_directory / ".truecast-permissions").touch()
    for file in files:
        previous = output_directory / file.name
        copy_permissions(previous if previous.is_file() else template, file)
    template.unlink()
