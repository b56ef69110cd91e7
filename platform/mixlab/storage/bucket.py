"""Storage under a prefix in S3. Steps work on copies in this machine's cache."""

import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from mixlab.files import file_digest
from mixlab.storage import cache, s3
from mixlab.storage.folder import Folder
from mixlab.storage.storage import DamagedError, Digests, Entry, Storage

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

T = TypeVar("T")
PART_BYTES = 16 << 20


class Bucket(Storage):
    remote = True

    def __init__(self, address: str, *, patient: bool = False) -> None:
        self.bucket, prefix = s3.split(address)
        self.prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
        self.patient = patient

    def address(self, name: str = "") -> str:
        return f"s3://{self.bucket}/{self.prefix}{name}"

    def _request(self, name: str, call: "Callable[[S3Client, str, str], T]") -> T:
        return s3.request(
            self.address(name),
            lambda client: call(client, self.bucket, self.prefix + name),
            patient=self.patient,
        )

    def read(self, name: str) -> str | None:
        with suppress(FileNotFoundError):
            data = self._request(name, lambda c, b, k: c.get_object(Bucket=b, Key=k)["Body"].read())
            return data.decode(errors="replace")
        return None

    def write(self, name: str, text: str, *, replace: bool = True) -> None:
        body = text.encode()
        if not replace:
            with suppress(NotImplementedError):
                self._request(
                    name, lambda c, b, k: c.put_object(Bucket=b, Key=k, Body=body, IfNoneMatch="*")
                )
                return
            if self.read(name) is not None:  # a store with no conditional writes
                raise FileExistsError(self.address(name))
        self._request(name, lambda c, b, k: c.put_object(Bucket=b, Key=k, Body=body))

    def _objects(self, folder: str) -> dict[str, s3.Object]:
        prefix = f"{self.prefix}{folder}/" if folder else self.prefix
        found = s3.objects(self.bucket, prefix, patient=self.patient)
        return {item.key.removeprefix(prefix): item for item in found}

    def listing(self, folder: str) -> dict[str, Entry]:
        return {name: Entry(item.size, item.etag) for name, item in self._objects(folder).items()}

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._request(name, lambda c, b, k: c.delete_object(Bucket=b, Key=k))

    def remove_folder(self, folder: str) -> None:
        names = [f"{folder}/{name}" for name in self._objects(folder)]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self.remove, names))
        for inner in {folder, *(name.rpartition("/")[0] for name in names)}:
            cache.drop(cache.place_of(self.address(inner)))

    def writing(self, folder: str) -> AbstractContextManager[Path]:
        return cache.using(self.address(folder))

    def keep(self, folder: str, files: list[str]) -> dict[str, str]:
        local = cache.place_of(self.address(folder))
        for name in files:
            self._request(f"{folder}/{name}", partial(_upload, local / name))
        return {name: file_digest(local / name) for name in files}

    def copy(self, source: str, target: str) -> None:
        origin: Any = {"Bucket": self.bucket, "Key": self.prefix + source}
        self._request(target, lambda c, b, k: c.copy_object(CopySource=origin, Bucket=b, Key=k))

    def is_whole(self, folder: str, files: Digests, etags: Digests | None = None) -> bool:
        found, etags = self._objects(folder), etags or {}
        with suppress(FileNotFoundError, FileExistsError):  # it changed while it was being read
            return found.keys() >= files.keys() and all(
                found[name].etag == etags.get(name) or found[name].digest() == digest
                for name, digest in files.items()
            )
        return False

    @contextmanager
    def reading(self, folder: str, files: Digests) -> Iterator[Path]:
        with cache.using(self.address(folder)) as local:
            missing = [n for n in files if not Folder(local).is_whole("", {n: files[n]})]
            if missing:
                listed = self.listing(folder)
                cache.make_room(sum(listed[name].size for name in missing if name in listed))
            for name in missing:
                self._fetch(f"{folder}/{name}", files[name], local / name)
            yield local

    def _fetch(self, name: str, digest: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        arriving = path.with_name(f".{uuid.uuid4().hex}")
        try:
            with suppress(FileNotFoundError, FileExistsError):
                self._request(name, lambda c, b, k: c.download_file(b, k, str(arriving)))
                if file_digest(arriving) == digest:
                    arriving.replace(path)
                    return
            raise DamagedError(f"{self.address(name)} is missing or damaged.")
        finally:
            arriving.unlink(missing_ok=True)


def _upload(path: Path, client: "S3Client", bucket: str, key: str) -> None:
    from boto3.s3.transfer import TransferConfig

    parts = TransferConfig(multipart_threshold=PART_BYTES, multipart_chunksize=PART_BYTES)
    with path.open("rb") as file:
        client.upload_fileobj(file, bucket, key, Config=parts)
