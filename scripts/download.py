"""Fetching VOC2006."""

import sys
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path

import pooch

from esslocal.utils import limits
from esslocal.utils.errors import InputError

SERVER_URL = "http://host.robots.ox.ac.uk/pascal/VOC/download/"
ARCHIVE_DIGESTS = {
    "voc2006_trainval.tar": (
        "sha512:69239a732268ca58f58b3f34bf632770e3e3c442f0032c80f48080b35de29318"
        "4b62c084c5cacb8f03ce7cafd2dcd518497dc247455fad6bddd25846b4c2ac78"
    ),
    "voc2006_test.tar": (
        "sha512:8a4f26dffa648e7cdfc4f710b201ebfa8911e31a10e8517d01125acc2e0c8f60"
        "ee888190bb35e9a6ffd764bcd8a51809fec2f571c478e9e8e352161edbb3513f"
    ),
}


def fetch_voc2006(
    directory: Path, source: str | None = None, digests: Mapping[str, str] | None = None
) -> Path:
    """Return `directory/VOC2006`, downloading and unpacking it first if it is not there.

    `source` is the URL or the local directory that holds the archives. `digests` gives each
    archive's name and `ALGORITHM:HEX`; bare hex is SHA-512 or SHA-256, by its length.
    """
    dataset = directory / "VOC2006"
    if dataset.is_dir():  # It only ever appears whole, by the rename below.
        return dataset
    directory.mkdir(parents=True, exist_ok=True)
    archives = [
        _verify_digest(_fetch_archive(name, source or SERVER_URL, directory), digest)
        for name, digest in (digests or ARCHIVE_DIGESTS).items()
    ]
    with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=directory) as temporary_directory:
        for archive in archives:
            _unpack_archive(archive, Path(temporary_directory))
        dataset_directories = [
            path.parent for path in Path(temporary_directory).glob("**/VOC2006/Annotations")
        ]
        if len(dataset_directories) != 1:
            raise InputError(f"{archives[0]}: holds no VOC2006/Annotations; use the VOC archives")
        dataset_directories[0].rename(dataset)
    return dataset


def _fetch_archive(name: str, source: str, directory: Path) -> Path:
    if "://" not in source:
        if not (local := Path(source) / name).is_file():
            raise InputError(f"{local}: no such file; put the archive there")
        return local
    url = f"{source.rstrip('/')}/{name}"
    pooch.get_logger().setLevel("WARNING")
    try:
        return Path(pooch.retrieve(url, None, name, directory, progressbar=sys.stderr.isatty()))
    except (OSError, ValueError) as error:
        raise InputError(
            f"{url}: download failed ({type(error).__name__}); try again, or set the source to "
            "a mirror (such as on thor.robots.ox.ac.uk) or a directory with the archives"
        ) from None


def _verify_digest(archive: Path, digest: str) -> Path:
    algorithm, _, expected = digest.lower().rpartition(":")
    algorithm = algorithm or ("sha256" if len(expected) == 64 else "sha512")
    if (actual := pooch.file_hash(str(archive), algorithm)) != expected:
        raise InputError(
            f"{archive}: its {algorithm} is {actual}, not the expected {expected}; delete it and "
            "try again or, if you trust it, unpack it yourself and use that VOC2006 directory"
        )
    return archive


def _unpack_archive(archive: Path, directory: Path) -> None:
    try:
        with tarfile.open(archive) as members:
            if sum(member.size for member in members) > limits.MAX_UNPACKED_BYTES:
                raise tarfile.TarError("far larger than VOC2006 when unpacked")
            for member in members:
                inside = (directory / member.name).resolve().is_relative_to(directory.resolve())
                if not inside or not (member.isfile() or member.isdir()):
                    raise tarfile.TarError(f"{member.name!r} is a link or leaves its folder")
            members.extractall(directory)
    except (tarfile.TarError, EOFError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{archive}: refused ({cause}); fetch it from another source") from None
