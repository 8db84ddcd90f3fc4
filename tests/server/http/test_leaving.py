"""A client that closes its socket. api/test_tiny_model.py counts the steps that this may take."""

import json
import socket

import pytest

from tests.server.process import metric, slow_stream, wait_for, wait_until_idle


@pytest.mark.parametrize("streamed", [False, True])
def test_a_closed_socket_aborts_every_choice(server, http, streamed):
    def aborted():
        return metric(http, "vllm:request_success_total", finished_reason="abort")

    before, body = aborted(), json.dumps(slow_stream(1000, stream=streamed, n=2))
    with socket.create_connection(("127.0.0.1", server.port)) as link:
        link.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_for(lambda: metric(http, "vllm:num_requests_running") == 2, "both choices to run")
    wait_until_idle(http)
    assert aborted() == before + 2
