import psutil


def test_an_idle_prefect_server_does_not_spin(services):
    children = psutil.Process().children(recursive=True)
    (server,) = (child for child in children if _is_prefect(child))
    assert any(server.cpu_percent(interval=1) < 50 for _ in range(30))


def _is_prefect(process):
    return "uvicorn" in (process.as_dict(["cmdline"])["cmdline"] or [])
