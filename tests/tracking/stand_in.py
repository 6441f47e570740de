"""A loopback stand-in for W&B's service. It answers just enough, and records what it is sent."""

import gzip
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ENTITY = "lab"


class StandIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.operations = []  # each GraphQL operation's name and variables
        self.history = {}  # rows, by run id
        self.refusing = ""  # requests that hold this text, if any

    def variables_of(self, operation):
        return [variables for name, variables in self.operations if name == operation]

    def answer(self, operation, variables):
        project = {"name": variables.get("project") or "fednas", "entity": {"name": ENTITY}}
        match operation:
            case "UpsertBucket":
                bucket = {"id": "1", "name": variables.get("name"), "project": project}
                return {"upsertBucket": {"bucket": bucket}}
            case "RunResumeStatus":
                return {"model": project | {"bucket": self._resumable(variables["name"])}}
            case "upsertView":
                place = {"id": "1", "name": variables["projectName"], "entityName": ENTITY}
                view = {"id": "Vmlldzox", "project": place, "spec": variables["spec"]}
                return {"upsertView": {"view": view}}
            case "CreateRunFiles":
                files = [{"name": name, "uploadUrl": self.url} for name in variables["files"]]
                return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
            case "GetProjects":
                page = {"hasNextPage": False, "endCursor": None, "__typename": "PageInfo"}
                return {"models": {"pageInfo": page, "edges": []}}
        viewer = {"id": "1", "entity": ENTITY, "username": "ada", "name": "Ada", "flags": "{}"}
        return {"viewer": viewer | {"teams": {"edges": []}}, "serverInfo": {"features": []}}

    def _resumable(self, run):
        if not (rows := self.history.get(run)):
            return None
        return {
            "id": "1",
            "name": run,
            "config": "{}",
            "wandbConfig": '{"t": 1}',
            "summaryMetrics": json.dumps({key: row[key] for row in rows for key in row}),
            "historyTail": json.dumps([json.dumps(rows[-1])]),
            "eventsTail": "[]",
            "historyLineCount": len(rows),
            "eventsLineCount": 0,
            "logLineCount": 0,
        }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        if self.server.refusing and self.server.refusing.encode() in body:
            self.reply(401, {"errors": [{"message": "the key is not valid"}]})
        elif self.path.endswith("/graphql"):
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation)\s*(\w*)", request["query"])[1]
            variables = request.get("variables") or {}
            self.server.operations.append((operation, variables))
            if "Artifact" in operation:
                self.reply(400, {"errors": [{"message": "the stand-in keeps no artifacts"}]})
            else:
                self.reply(200, {"data": self.server.answer(operation, variables)})
        elif self.path.endswith("/file_stream"):
            lines = json.loads(body).get("files", {}).get("wandb-history.jsonl", {})
            rows = self.server.history.setdefault(self.path.split("/")[-2], [])
            rows += map(json.loads, lines.get("content", []))
            self.reply(200, {})
        else:
            self.reply(404, {})

    def do_PUT(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.reply(200, {})

    def reply(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
