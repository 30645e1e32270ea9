"""As much of a W&B server as a run needs, on the loopback address. W&B's real client talks to it."""

import gzip
import json
import re
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.status = 200  # of every answer
        self.runs = defaultdict(dict)  # by "entity/project/id": the latest of each field
        self.history = defaultdict(dict)  # likewise: rows by line number, which a client may write over
        self.summaries = defaultdict(dict)  # likewise: each upload replaces it whole
        self.exit_codes = {}
        self.views = []

    def curve(self, run, key):
        return [row[key] for _, row in sorted(self.history[run].items()) if key in row]

    def config(self, run):
        return {key: entry.get("value") for key, entry in json.loads(self.runs[run]["config"]).items()}

    def answer(self, operation, given):
        if operation in ("Viewer", "GetDefaultEntity"):
            return {"viewer": {"id": "1", "entity": "me", "username": "me", "teams": {"edges": []}}}
        if operation == "UpsertBucket":
            return {"upsertBucket": {"bucket": self._upsert(given), "inserted": True}}
        if operation == "RunResumeStatus":
            return {"model": {"id": "1", "name": given["project"], "bucket": self._progress(given)}}
        if operation == "UpsertView2":
            self.views.append(given)
            return {"upsertView": {"view": {"id": "1", "name": given["name"]}, "inserted": True}}
        if operation == "CreateRunFiles":
            files = [{"name": name, "uploadUrl": f"{self.address}/upload/{name}"} for name in given["files"]]
            return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
        return None  # artifacts among them

    def _upsert(self, given):
        entity = given.get("entity") or "me"
        self.runs[f"{entity}/{given['project']}/{given['name']}"] |= {k: v for k, v in given.items() if v is not None}
        project = {"id": "1", "name": given["project"], "entity": {"id": "1", "name": entity}}
        return {"id": "1", "name": given["name"], "displayName": given.get("displayName"), "project": project}

    def _progress(self, given):
        run = f"{given.get('entity') or 'me'}/{given['project']}/{given['name']}"
        if run not in self.runs:
            return None
        rows = [json.dumps(row) for _, row in sorted(self.history[run].items())]
        return {
            **{"id": "1", "name": given["name"], "wandbConfig": '{"t": 1}'},
            **{"config": self.runs[run].get("config", "{}"), "summaryMetrics": json.dumps(self.summaries[run])},
            **{"historyLineCount": len(rows), "historyTail": json.dumps(rows[-1:])},
            **{"eventsLineCount": 0, "eventsTail": "[]", "logLineCount": 0},
        }

    def receive(self, run, stream):
        lines = stream.get("files", {}).get("wandb-history.jsonl", {"offset": 0, "content": []})
        self.history[run] |= dict(enumerate(map(json.loads, lines["content"]), lines["offset"]))
        for line in stream.get("files", {}).get("wandb-summary.json", {}).get("content", []):
            self.summaries[run] = json.loads(line)
        if stream.get("complete"):
            self.exit_codes[run] = stream["exitcode"]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        answer = {}
        if self.server.status == 200 and self.path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation) (\w+)", request["query"])[1]
            data = self.server.answer(operation, request.get("variables"))
            answer = {"data": data} if data else {"errors": [{"message": f"{operation} is not served"}]}
        elif self.server.status == 200 and (run := re.fullmatch("/files/(.+)/file_stream", self.path)):
            self.server.receive(run[1], json.loads(body))
        content = json.dumps(answer).encode()
        self.send_response(self.server.status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def logged_in(patch, home):
    """A user who is logged in to a new server. W&B reads its settings once, so it is shut down before and after."""
    import wandb

    with WandbServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        wandb.teardown()
        patch.delenv("WANDB_MODE")
        patch.setenv("HOME", str(home))
        patch.setenv("WANDB_BASE_URL", server.address)
        patch.setenv("WANDB_API_KEY", "0" * 40)
        try:
            yield server
        finally:
            wandb.teardown()
            server.shutdown()
