"""A stand-in for W&B's server on loopback, and runs' folders to send."""

import collections
import contextlib
import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from distrl.core.algorithm import Clock
from distrl.monitoring.metrics import Metrics


def add_rows(root, *steps, role="train"):
    for env_steps in steps:
        Metrics(root / role).write("main", Clock(env_steps), {"x": env_steps / 10})


class WandBServer(ThreadingHTTPServer):
    """Keeps each run's history by project and id. It refuses the next `refusals` requests with rows, for good."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.histories, self.deleted, self.refusals = collections.defaultdict(list), set(), 0

    def steps(self, project):
        """The env steps of each row, for each of the project's runs."""
        runs = [rows for (there, _), rows in self.histories.items() if there == project]
        return [[json.loads(row)["env_steps"] for row in rows] for rows in runs]

    def graphql(self, query, variables):
        project, name = variables.get("project"), variables.get("name")
        about = {"id": "p", "name": project, "entity": {"id": "e", "name": "me"}}
        bucket = {"id": name, "name": name, "displayName": "run", "config": "{}", "project": about}
        if "upsertBucket" in query:
            if name in self.deleted:
                return None
            if project:
                self.histories.setdefault((project, name), [])
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if "RunResumeStatus" in query:
            if (rows := self.histories.get((project, name))) is None:
                return {"model": about | {"bucket": None}}
            bucket |= {"historyLineCount": len(rows), "historyTail": json.dumps(rows[-1:]), "eventsTail": "[]"}
            bucket |= {"eventsLineCount": 0, "logLineCount": 0, "summaryMetrics": "{}", "wandbConfig": '{"t": 1}'}
            return {"model": about | {"bucket": bucket}}
        viewer = {"id": "v", "entity": "me", "username": "me", "name": "me", "email": "", "admin": False}
        viewer |= {"flags": "{}", "teams": {"edges": []}, "apiKeys": {"edges": []}, "deletedAt": None}
        uploads = {"runID": name, "uploadHeaders": [], "files": []}
        return {"viewer": viewer, "serverInfo": {"features": []}, "createRunFiles": uploads}

    def stream(self, project, name, chunk):
        if chunk and self.refusals:
            self.refusals -= 1
            return 400
        if chunk:
            self.histories[project, name] += chunk["content"]
        return 200


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request, data = json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body), None
        if self.path.endswith("graphql"):
            data = self.server.graphql(request["query"], request.get("variables") or {})
            code = 200 if data else 410
        else:
            code = self.server.stream(*self.path.split("/")[-3:-1], request.get("files", {}).get("wandb-history.jsonl"))
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"data": data}).encode())

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def wandb_on_loopback(folder):
    with WandBServer() as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        variables = {"BASE_URL": f"http://127.0.0.1:{server.server_port}", "API_KEY": "0" * 40, "MODE": "online"}
        variables |= {"ERROR_REPORTING": "false", **dict.fromkeys(("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), str(folder))}
        for name, value in variables.items():
            patch.setenv(f"WANDB_{name}", value)
        patch.setenv("NETRC", str(folder / "netrc"))
        wandb = pytest.importorskip("wandb")
        try:
            yield server
        finally:
            wandb.teardown()
            server.shutdown()
