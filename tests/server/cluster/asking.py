from itertools import count

from tests.server.process import samples_of

HEAD = "127.0.0.2:6379"
ROUTE = "/v1/completions"
REPLICA = "x-trueodds-replica"


def replicas_of(client):
    return {sample.labels["engine"] for sample in samples_of(client)}


def a_session_for_each_replica(client):
    """Two sets of headers, which lead to different replicas."""
    found = {}
    for number in count():
        headers = {"x-session-id": str(number)}
        found[client.get("/v1/models", headers=headers).raise_for_status().headers[REPLICA]] = headers
        if len(found) == 2:
            return list(found.values())
        assert number < 100, "Only one replica answers."


def replica_processes(node):
    return [child for child in node.children(recursive=True) if "trueodds:Replica" in " ".join(child.cmdline())]
