"""The Postgres and S3 of `make infra-up`, as one who has none of their keys finds them."""

import socket
import ssl
from contextlib import suppress

import httpx
import psycopg
import pytest
import yaml

from tests.infra.kuberay import INFRA


def test_no_http_port_of_seaweedfs_gives_an_object(stack):
    for part, path, status in (
        ("s3", "/mixlab/", 403),
        ("filer", "/buckets/mixlab/", 404),
        ("master", "/dir/lookup?volumeId=1", 404),
        ("volume", "/1,0123456789", 401),
    ):
        url = f"http://127.0.0.1:{stack.chosen['ports'][f'{part}.port']}{path}"
        assert httpx.get(url, trust_env=False, timeout=120).status_code == status


@pytest.mark.parametrize("part", ["master", "volume", "filer", "s3"])
def test_its_grpc_ports_answer_only_to_its_own_certificate(stack, part):
    def is_greeted(*, with_certificate):
        context = ssl.create_default_context(cafile=(pem := stack.folder / "seaweedfs.pem"))
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.set_alpn_protocols(["h2"])
        if with_certificate:
            context.load_cert_chain(pem)
        address = ("127.0.0.1", stack.chosen["ports"][f"{part}.port.grpc"])
        with (
            suppress(ssl.SSLError, ConnectionError),
            socket.create_connection(address, timeout=120) as plain,
            context.wrap_socket(plain, server_hostname="127.0.0.1") as secure,
        ):
            return bool(secure.recv(1))
        return False

    assert (is_greeted(with_certificate=True), is_greeted(with_certificate=False)) == (True, False)


def test_postgres_asks_for_its_password(stack):
    with pytest.raises(psycopg.OperationalError, match="password"):
        psycopg.connect(stack.database_url().replace(stack.chosen["password"], "wrong"))


def test_compose_signs_the_requests_that_the_local_stack_signs(stack):
    service = yaml.safe_load((INFRA / "compose.yaml").read_text())["services"]["s3"]
    given = stack.process("weed").environ()
    keys = [name for name in given if name.startswith("WEED_JWT") and name.endswith("_KEY")]
    assert len(keys) == 4
    assert service["environment"] == dict.fromkeys(keys, "${S3_SECRET_KEY:?}")
    assert "-disableHttp" in service["command"]
