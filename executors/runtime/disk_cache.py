"""Compiled kernels on disk. Whatever is wrong with the cache, the only cost is a recompile.

An entry is machine code that we will run, so it is read only from a folder that no other user can write, and only
if its checksum, which also covers its key, is right.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path

MAX_BYTES = 2**30
_SUFFIX = ".kernel"
_CHECKSUM_BYTES = hashlib.sha256().digest_size

# Listing the folder is slow, so it is trimmed at a process's first write and then once per sixteenth of its size.
_bytes_until_trim: dict[Path, int] = {}


@dataclass(frozen=True)
class CacheInfo:
    directory: Path
    entries: int
    bytes: int
    max_bytes: int

    def __str__(self) -> str:
        return f"{self.directory}: {self.entries} kernels, {self.bytes / 2**20:.1f} of {self.max_bytes // 2**20} MiB"


def cache_directory() -> Path:
    """This user's folder in NVPRIMS_CACHE_DIR, which defaults to ~/.cache/nvprims."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nvprims")
    return Path(os.path.expanduser(os.environ.get("NVPRIMS_CACHE_DIR") or default), f"kernels-{os.getuid()}")


def cache_info() -> CacheInfo:
    directory = cache_directory()
    entries = _entries(directory)
    return CacheInfo(directory, len(entries), sum(size for _, size, _ in entries), MAX_BYTES)


def clear_cache() -> int:
    """Deletes the cached kernels and no other file. Returns how many went."""
    return sum(_remove(path) for _, _, path in _entries(cache_directory()))


def read(key: str) -> bytes | None:
    directory = cache_directory()
    if not _is_private(directory):
        return None
    path = directory / (key + _SUFFIX)
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, binary = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, binary):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used go first
    return binary


def write(key: str, binary: bytes) -> None:
    directory = cache_directory()
    with contextlib.suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(directory):
            return
        # With the entries' suffix, what a killed process leaves behind is trimmed like them.
        descriptor, partial = tempfile.mkstemp(prefix="partial-", suffix=_SUFFIX, dir=directory)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, binary) + binary)
            os.replace(partial, directory / (key + _SUFFIX))
        except BaseException:
            _remove(Path(partial))
            raise
        left = _bytes_until_trim.get(directory, 0) - len(binary) - _CHECKSUM_BYTES
        _bytes_until_trim[directory] = left if left >= 0 else _trim(directory)


def _checksum(key: str, binary: bytes) -> bytes:
    return hashlib.sha256(key.encode() + binary).digest()


def _is_private(directory: Path) -> bool:
    try:
        status = directory.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o022


def _entries(directory: Path) -> list[tuple[int, int, Path]]:
    """The time of last use, size and path of each entry, oldest first."""
    entries = []
    if _is_private(directory):
        for path in directory.glob("*" + _SUFFIX):
            with contextlib.suppress(OSError):  # another process may be trimming
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
    return sorted(entries)


def _trim(directory: Path) -> int:
    """Makes room, and returns how many bytes may be written before the next trim."""
    room = MAX_BYTES // 16
    entries = _entries(directory)
    total = sum(size for _, size, _ in entries)
    for _, size, path in entries:
        if total + room <= MAX_BYTES:
            break
        _remove(path)
        total -= size
    return room


def _remove(path: Path) -> bool:
    try:
        path.unlink()
    except OSError:
        return False
    return True
