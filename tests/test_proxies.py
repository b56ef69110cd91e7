import os
import urllib.request

import httpx
import pytest
import requests.utils

from mixlab.environment import proxy_exceptions, service_environment


@pytest.fixture(autouse=True)
def _no_proxy_settings(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def proxied(host):
    """Whether each of the three ways in which our libraries decide would use the proxy."""
    url = f"http://{host}:4200/api"
    with httpx.Client() as client:
        by_httpx = client._transport_for_url(httpx.URL(url)) is not client._transport
    by_requests = bool(requests.utils.get_environ_proxies(url))
    return {by_httpx, by_requests, not urllib.request.proxy_bypass(f"{host}:4200")}


@pytest.mark.parametrize("proxy", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
@pytest.mark.parametrize("exceptions", ["NO_PROXY", "no_proxy"])
def test_only_loopback_and_the_users_exceptions_go_past_the_proxy(proxy, exceptions):
    os.environ |= {proxy: "http://127.0.0.1:9", exceptions: "lab.example"}
    assert proxied("127.0.0.1") == {True}
    os.environ |= service_environment()
    for host in ("127.0.0.1", "localhost", "lab.example"):
        assert proxied(host) == {False}
    assert proxied("prefect.example") == {True}


def test_a_socks_proxy_is_obeyed_too():
    os.environ["ALL_PROXY"] = "socks5://127.0.0.1:9"
    os.environ |= service_environment()
    assert (proxied("127.0.0.1"), proxied("prefect.example")) == ({False}, {True})


def test_settings_that_need_no_exception_are_left_alone():
    assert proxy_exceptions() == {}
    os.environ |= {"HTTP_PROXY": "http://127.0.0.1:9", "NO_PROXY": "*"}
    assert set(proxy_exceptions("10.0.0.5").values()) == {"*"}
