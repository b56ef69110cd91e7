"""Start and stop real Postgres and S3 (SeaweedFS) servers on loopback, without Docker.

    python -m infra.local up [FOLDER]     starts them, and prints the settings for a shell
    python -m infra.local down [FOLDER]   stops them, and keeps their data

Ports and passwords are chosen at the first start, and kept in the folder.
"""

import argparse
import json
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import boto3
import psutil
import psycopg
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from psycopg import sql

from mixlab.environment import home
from mixlab.files import atomic_write

from .programs import is_root, program

NAME = "mixlab"
NOBODY = 65534
_WEED_PORTS = [
    f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


def _free_ports(count: int) -> list[int]:
    """Return free ports below the ephemeral range, so that they stay free across a restart."""
    ports: list[int] = []
    with ExitStack() as stack:
        while len(ports) < count:
            with suppress(OSError):
                port = 20_000 + secrets.randbelow(10_000)
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
                ports.append(port)
    return ports


def _self_signed_certificate() -> str:
    """Return a new key and a self-signed certificate for loopback, as the text of one PEM file."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=mixlab")
    hosts = [x509.IPAddress(ip_address("127.0.0.1")), x509.DNSName("localhost")]
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=3650))
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return (certificate.public_bytes(pem) + secret).decode()


class Stack:
    """A Postgres and a SeaweedFS server, whose data, ports and passwords are kept in one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (kept := self.folder / "settings.json").exists():
            names = ["postgres", *_WEED_PORTS]
            ports = dict(zip(names, _free_ports(len(names)), strict=True))
            keys = {key: secrets.token_hex(16) for key in ("password", "key_id", "key", "signing")}
            atomic_write(kept, json.dumps({"ports": ports, **keys}), private=True)
        self.chosen: dict[str, Any] = json.loads(kept.read_text())

    def database_url(self, database: str = NAME) -> str:
        password, port = self.chosen["password"], self.chosen["ports"]["postgres"]
        return f"postgresql://{NAME}:{password}@127.0.0.1:{port}/{database}"

    def aws_settings(self) -> dict[str, str]:
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.chosen['ports']['s3.port']}",
            "AWS_ACCESS_KEY_ID": self.chosen["key_id"],
            "AWS_SECRET_ACCESS_KEY": self.chosen["key"],
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def settings(self) -> dict[str, str]:
        return {
            "MIXLAB_DATABASE_URL": self.database_url(),
            "MIXLAB_ARTIFACTS": f"s3://{NAME}/artifacts",
            **self.aws_settings(),
        }

    def up(self) -> None:
        self.start_postgres()
        self.start_s3()

    def down(self) -> None:
        self.stop("postgres", signal.SIGINT)  # This is Postgres's fast shutdown.
        self.stop("weed", signal.SIGTERM)

    def create_database(self, database: str) -> None:
        with (
            psycopg.connect(self.database_url("postgres"), autocommit=True) as connection,
            suppress(psycopg.errors.DuplicateDatabase),
        ):
            connection.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(database)))

    def start_postgres(self) -> None:
        data, tools = self.folder / "postgres", program("postgres").parent
        # Postgres refuses to be root. As another user it keeps only the right to reach its files.
        rights = "+dac_read_search"
        other = [f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        other += [f"--inh-caps={rights}", f"--ambient-caps={rights}"]
        as_user = ["setpriv", *other] if is_root() else []
        if not (data / "PG_VERSION").exists():
            shutil.rmtree(data, ignore_errors=True)
            data.mkdir(mode=0o700)
            password = self.folder / "password"
            atomic_write(password, self.chosen["password"], private=True)
            if is_root():
                os.chown(data, NOBODY, NOBODY)
            options = [f"--username={NAME}", f"--pwfile={password}", "--auth=scram-sha-256"]
            initdb = [str(tools / "initdb"), *options, "--encoding=UTF8", "--locale=C", str(data)]
            subprocess.run([*as_user, *initdb], check=True, stdout=subprocess.DEVNULL, cwd="/")
        listening = ["-h", "127.0.0.1", "-p", str(self.chosen["ports"]["postgres"]), "-k", ""]
        command = [*as_user, str(tools / "postgres"), "-D", str(data), *listening]
        self._start("postgres", command, {}, lambda: self.create_database(NAME))

    def start_s3(self) -> None:
        data, aws = self.folder / "seaweedfs", self.aws_settings()
        data.mkdir(mode=0o700, exist_ok=True)
        keys = {"accessKey": self.chosen["key_id"], "secretKey": self.chosen["key"]}
        user = {"name": NAME, "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        atomic_write(self.folder / "s3.json", json.dumps({"identities": [user]}), private=True)
        command = [
            *(str(program("weed")), "server", f"-dir={data}"),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=0"),
            *("-volume.preStopSeconds=0", "-s3", f"-s3.config={self.folder / 's3.json'}"),
            "-s3.port.iceberg=0",
            "-disableHttp",
            *(f"-{name}={self.chosen['ports'][name]}" for name in _WEED_PORTS),
        ]
        client = boto3.client(
            "s3",
            endpoint_url=aws["AWS_ENDPOINT_URL"],
            aws_access_key_id=aws["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=aws["AWS_SECRET_ACCESS_KEY"],
            region_name=aws["AWS_DEFAULT_REGION"],
            config=Config(retries={"max_attempts": 0}, read_timeout=10, proxies={}),
        )

        def take_a_file() -> None:
            if NAME not in [bucket["Name"] for bucket in client.list_buckets()["Buckets"]]:
                client.create_bucket(Bucket=NAME)
            client.put_object(Bucket=NAME, Key="ready", Body=bytes(4096))
            client.delete_object(Bucket=NAME, Key="ready")

        self._start("weed", command, self._weed_security(), take_a_file)

    def _weed_security(self) -> dict[str, str]:
        """Return the variables that secure SeaweedFS's internal ports, which are otherwise open."""
        if not (pem := self.folder / "seaweedfs.pem").exists():
            atomic_write(pem, _self_signed_certificate(), private=True)
        settings = {"WEED_GRPC_CA": str(pem)}
        for part in ("MASTER", "VOLUME", "FILER", "S3", "CLIENT"):
            settings |= {f"WEED_GRPC_{part}_{file}": str(pem) for file in ("CERT", "KEY")}
        for use in ("SIGNING", "SIGNING_READ", "FILER_SIGNING", "FILER_SIGNING_READ"):
            settings[f"WEED_JWT_{use}_KEY"] = self.chosen["signing"]
            # The default of 10 is too short under load.
            settings[f"WEED_JWT_{use}_EXPIRES_AFTER_SECONDS"] = "3600"
        return settings

    def process(self, name: str) -> psutil.Process | None:
        """Return the named server's process, unless it has ended or its id has been reused."""
        with suppress(FileNotFoundError, psutil.Error):
            found = psutil.Process(int((self.folder / f"{name}.pid").read_text()))
            if any(str(self.folder) in word for word in found.cmdline()):
                return found
        return None

    def _start(
        self, name: str, command: list[str], settings: dict[str, str], use: Callable[[], None]
    ) -> None:
        log, started = self.folder / f"{name}.log", None
        if self.process(name) is None:
            with log.open("ab") as file:
                started = subprocess.Popen(
                    command,
                    env={"PATH": os.environ.get("PATH", ""), "HOME": str(self.folder), **settings},
                    cwd=self.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    start_new_session=True,
                    umask=0o077,  # SeaweedFS puts sockets that ask for no key in /tmp.
                )
            atomic_write(self.folder / f"{name}.pid", str(started.pid))
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and not (started and started.poll() is not None):
            with suppress(psycopg.OperationalError, BotoCoreError, ClientError):
                return use()
            time.sleep(0.2)
        raise SystemExit(f"{name} did not start. Its log is {log}.")

    def stop(self, name: str, how: signal.Signals) -> None:
        if process := self.process(name):
            process.send_signal(how)
            deadline = time.monotonic() + 60
            while self.process(name):
                if time.monotonic() > deadline:
                    process.kill()
                time.sleep(0.1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=["up", "down"])
    parser.add_argument("folder", nargs="?", type=Path, default=home() / "infra")
    arguments = parser.parse_args()
    stack = Stack(arguments.folder)
    if arguments.action == "down":
        stack.down()
        print(f"Postgres and S3 are stopped. Their data stays in {stack.folder}.", file=sys.stderr)
        return
    stack.up()
    for name, value in stack.settings().items():
        print(f"export {name}={shlex.quote(value)}")


if __name__ == "__main__":
    main()
