"""The listener on a real socket, with an application that only echoes."""

import http.client
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager

import httpx
import pytest
from starlette.responses import Response

from tests.server.http.guarded import echo
from tests.server.process import PATIENCE
from trueodds.engine import StartupError
from trueodds.server.flags import ServeFlags
from trueodds.server.http.guards.stack import GuardedApp
from trueodds.server.http.listener import Listener


@contextmanager
def listening(app=echo, **settings):
    flags = ServeFlags(model="echo", port=0, **settings)
    listener = Listener(flags)
    server = listener.server(GuardedApp(app, flags, count=lambda status: None))
    thread = threading.Thread(target=server.run, args=([listener.listen()],))
    thread.start()
    try:
        yield listener.port
    finally:
        server.should_exit = True
        thread.join()


def answer_to(port, sent):
    """All that the server sends before it closes the connection."""
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as link:
        link.sendall(sent)
        return link.makefile("rb").read()


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=folder, check=True)
    return {"ssl_certfile": folder / "cert.pem", "ssl_keyfile": folder / "key.pem"}


def test_tls_serves_a_client_that_verifies_it(certificate):
    trust = ssl.create_default_context(cafile=certificate["ssl_certfile"])
    with listening(**certificate) as port:
        assert httpx.post(f"https://127.0.0.1:{port}", json=[1], verify=trust, timeout=PATIENCE).json() == [1]
        with pytest.raises(httpx.TransportError):
            httpx.get(f"http://127.0.0.1:{port}", verify=trust, timeout=PATIENCE)


def test_tls_can_require_a_client_certificate(certificate):
    trust = ssl.create_default_context(cafile=certificate["ssl_certfile"])
    with listening(**certificate, ssl_ca_certs=certificate["ssl_certfile"]) as port:
        with pytest.raises(httpx.TransportError):
            httpx.get(f"https://127.0.0.1:{port}", verify=trust, timeout=PATIENCE)
        trust.load_cert_chain(*certificate.values())
        assert httpx.get(f"https://127.0.0.1:{port}", verify=trust, timeout=PATIENCE).status_code == 200


def test_swapped_tls_files_are_explained(certificate):
    swapped = dict(zip(certificate, reversed(certificate.values()), strict=True))
    with pytest.raises(StartupError, match="--ssl-certfile"):
        Listener(ServeFlags(model="echo", port=0, **swapped))


@pytest.mark.parametrize("sent", [b"", b"POST /v1/echo HTTP/1.1\r\nHost: "])
def test_a_client_that_never_finishes_its_head_is_dropped(sent):
    with listening(client_timeout=0.1) as port:
        assert answer_to(port, sent) == b""


def test_a_client_that_never_finishes_its_body_gets_408():
    with listening(client_timeout=1) as port:
        answer = answer_to(port, b"POST /v1/echo HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
    assert answer.startswith(b"HTTP/1.1 408")
    assert b"--client-timeout" in answer


def test_endless_headers_are_refused():
    with listening() as port, socket.create_connection(("127.0.0.1", port), PATIENCE) as link:
        link.sendall(b"GET / HTTP/1.1\r\nX-Filler: ")
        with pytest.raises(ConnectionError):
            for _ in range(64):
                link.sendall(b"a" * 2**20)


@pytest.mark.skipif(sys.platform != "linux", reason="It rests on Linux's TCP_USER_TIMEOUT.")
def test_a_client_that_stops_reading_is_dropped():
    dropped = threading.Event()

    async def flood(scope, receive, send):
        await receive()
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": bytes(16 * 2**20), "more_body": True})
        assert (await receive())["type"] == "http.disconnect"
        dropped.set()

    with listening(flood, client_timeout=1) as port:
        link = http.client.HTTPConnection("127.0.0.1", port)
        link.request("GET", "/")
        assert dropped.wait(PATIENCE)
        link.close()


def test_an_encrypted_key_is_refused_and_no_password_is_asked_for(certificate, tmp_path):
    key = tmp_path / "key.pem"
    encrypt = ["openssl", "pkey", "-aes256", "-passout", "pass:secret", "-in", certificate["ssl_keyfile"], "-out", key]
    subprocess.run(encrypt, check=True)
    with pytest.raises(StartupError, match="unencrypted key"):
        Listener(ServeFlags(model="echo", port=0, **certificate | {"ssl_keyfile": key}))


def test_the_tls_key_is_read_once(certificate, tmp_path):
    key = tmp_path / "key.pem"
    key.write_bytes(certificate["ssl_keyfile"].read_bytes())
    listener = Listener(ServeFlags(model="echo", port=0, **certificate | {"ssl_keyfile": key}))
    listener.release()
    key.unlink()  # As a pipe would be empty.
    assert isinstance(listener.server(Response()).config.ssl, ssl.SSLContext)
