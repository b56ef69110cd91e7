"""Storage under a prefix in an S3 bucket. Steps work on copies in this machine's cache."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from mixlab.files import file_digest
from mixlab.storage import cache, checksums, s3
from mixlab.storage.cache import CacheReservation
from mixlab.storage.ranges import THREADS, RangeFiles, map_reads
from mixlab.storage.remote import RemoteFile
from mixlab.storage.s3_requests import Purpose
from mixlab.storage.storage import Digests, FileInfo, Sizes, Storage

_SMALL_BYTES = 64 << 10


class S3Storage(Storage):
    remote = True

    def __init__(self, address: str, *, patient: bool = False) -> None:
        self.bucket, prefix = s3.split_address(address)
        self.prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
        self.patient = patient

    def address(self, name: str = "") -> str:
        return f"s3://{self.bucket}/{self.prefix}{name}"

    def _location(self, name: str) -> s3.S3Location:
        return s3.S3Location(self.bucket, self.prefix + name, self.patient)

    def read(self, name: str) -> str | None:
        with suppress(FileNotFoundError):
            return self._location(name).read_all().decode(errors="replace")
        return None

    def write(self, name: str, text: str, *, replace: bool = True) -> None:
        body = text.encode()
        purpose: Purpose = "write" if len(body) < _SMALL_BYTES else "transfer"
        if not replace:
            with suppress(NotImplementedError):
                self._location(name).write(body, purpose, IfNoneMatch="*")
                return
            if self.read(name) is not None:  # This store has no conditional writes.
                raise FileExistsError(self.address(name))
        self._location(name).write(body, purpose)

    def _objects(self, folder: str) -> dict[str, s3.S3Object]:
        prefix = f"{self.prefix}{folder}/" if folder else self.prefix
        found = s3.list_objects(self.bucket, prefix, patient=self.patient)
        return {item.key.removeprefix(prefix): item for item in found}

    def list_files(self, folder: str) -> dict[str, FileInfo]:
        return {
            name: FileInfo(item.size, item.etag) for name, item in self._objects(folder).items()
        }

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._location(name).request(lambda c, b, k: c.delete_object(Bucket=b, Key=k), "write")

    def remove_folder(self, folder: str) -> None:
        names = [f"{folder}/{name}" for name in self._objects(folder)]
        map_reads(self.remove, names)
        for inner in {folder, *names, *(name.rpartition("/")[0] for name in names)}:
            cache.drop(cache.cache_folder(self.address(inner)))

    def staging_folder(self, folder: str) -> AbstractContextManager[Path]:
        return cache.use_folder(self.address(folder))

    def persist(self, folder: str, files: list[str]) -> dict[str, str]:
        local, digests = cache.cache_folder(self.address(folder)), {}
        for name in files:
            cache.record(size := (path := local / name).stat().st_size)
            self._location(f"{folder}/{name}").upload(path)
            if checksums.has_table(name):
                block = checksums.block_size(name, size)
                with path.open("rb") as file:
                    digests[name], table = checksums.digest_and_table(file, block)
                (self._location(folder) / checksums.table_name(digests[name])).write(table)
            else:
                digests[name] = file_digest(path)
        return digests

    def copy(self, source: str, target: str, files: Digests, prefix: str = "") -> None:
        old, new = self._location(source), self._location(target)

        def copy_file(name: str) -> None:
            (new / f"{prefix}{name}").copy_from(old / name)
            if checksums.has_table(name):
                table = checksums.table_name(files[name])
                with suppress(FileNotFoundError):  # A reader makes a table that is missing.
                    (new / table).copy_from(old / table)

        map_reads(copy_file, [*files])

    def verify(self, folder: str, files: Digests, etags: Digests | None = None) -> bool:
        found, etags = self._objects(folder), etags or {}
        with suppress(FileNotFoundError, FileExistsError):  # An object may change while it is read.
            return found.keys() >= files.keys() and all(
                found[name].etag == etags.get(name) or found[name].digest() == digest
                for name, digest in files.items()
            )
        return False

    @contextmanager
    def open_ranges(
        self,
        folder: str,
        files: Digests,
        etags: Digests | None = None,
        sizes: Sizes | None = None,
        own: Collection[str] | None = None,
    ) -> Iterator[RangeFiles]:
        location, allowance = self._location(folder), CacheReservation()
        etags, sizes = etags or {}, sizes or {}
        if len(files.keys() - sizes.keys()) > THREADS:  # One listing saves a request for each.
            sizes = {name: entry.size for name, entry in self.list_files(folder).items()}
        with cache.use_folder(self.address(folder)) as local:
            opened = {
                name: RemoteFile(
                    location, name, digest, local, allowance, sizes.get(name), etags.get(name)
                )
                for name, digest in files.items()
            }
            map_reads(RemoteFile.prepare, [opened[name] for name in own or ()])
            yield opened

    @contextmanager
    def open_folder(
        self, folder: str, files: Digests, sizes: Sizes | None = None
    ) -> Iterator[Path]:
        with self.open_ranges(folder, files, sizes=sizes) as opened:
            map_reads(lambda file: file.download(), [*opened.values()])
            yield cache.cache_folder(self.address(folder))

    @contextmanager
    def open_file(
        self, folder: str, name: str, digest: str, size: int | None = None
    ) -> Iterator[Path]:
        with cache.use_folder(self.address(f"{folder}/{name}")) as local:
            file = RemoteFile(self._location(folder), name, digest, local, CacheReservation(), size)
            yield file.download()
