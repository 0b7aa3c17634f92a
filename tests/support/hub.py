"""As much of the Hugging Face hub as an upload needs, on loopback."""

import base64
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_stand_in"


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        path = self.path.partition("?")[0]
        self.server.seen.append(f"{self.command} {path}")
        is_known = self.headers["Authorization"] == f"Bearer {TOKEN}"
        status, reply = self.route(path, body) if is_known else (401, {"error": "Invalid credentials"})
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", str(len(data := json.dumps(reply).encode())))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = answer

    def route(self, path, body):
        hub = self.server
        if path in ("/api/whoami-v2", "/api/validate-yaml"):
            return 200, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            status = 409 if name in hub.repositories else 200
            hub.repositories.setdefault(name, {"private": asked.get("visibility") == "private", "files": {}})
            return status, {"url": f"{hub.url}/{name}"}
        owner, name, action, *_ = [*path.removeprefix("/api/models/").split("/"), "info"]
        if (repository := hub.repositories.get(name := f"{owner}/{name}")) is None:
            return 404, {}
        files = repository["files"]
        if action == "info":
            siblings = [{"rfilename": file} for file in files]
            return 200, {"id": name, "private": repository["private"], "siblings": siblings}
        if action == "tree":
            return 200, [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in files]
        if action == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [{"path": file["path"]} | mode for file in json.loads(body)["files"]]}
        if hub.is_full:
            return 400, {"error": "Storage limit reached"}
        for change in map(json.loads, body.splitlines()):
            if change["key"] == "file":
                files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
            elif change["key"] == "deletedFile":
                del files[change["value"]["path"]]
        return 200, {"commitUrl": f"{hub.url}/{name}/commit/{'a' * 40}", "commitOid": "a" * 40}

    def log_message(self, *given):
        pass


@contextlib.contextmanager
def stand_in_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.repositories, server.seen, server.is_full = {}, [], False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
