"""A model hub on loopback, for the real `huggingface_hub` client."""

import contextlib
import functools
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest import mock

import huggingface_hub


def digest(data):
    return hashlib.sha1(data).hexdigest()


@contextlib.contextmanager
def serve_hub(folders, failing=None):
    """`folders` maps a repository and a revision to its files. `org/gated` is gated.

    `failing` maps a file's name to the status that it gets, and may change while the hub runs.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, _, rest = self.path[1:].partition("/resolve/")
            revision, _, name = rest.partition("/")
            if failing and name in failing:
                return self.reply(failing[name], {})
            for (known, branch), folder in folders.items():
                commit = digest(branch.encode())
                if known == repository and revision in (branch, commit):
                    return self.send_file(Path(folder, name), commit)
            if repository == "org/gated":
                return self.reply(403, {"X-Error-Code": "GatedRepo"})
            exists = any(known == repository for known, _ in folders)
            return self.reply(
                404, {"X-Error-Code": "RevisionNotFound" if exists else "RepoNotFound"}
            )

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def send_file(self, path, commit):
            if not path.is_file():
                return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            data = path.read_bytes()
            return self.reply(200, {"X-Repo-Commit": commit, "ETag": digest(data)}, data)

        def reply(self, status, headers, body=b""):
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(
            huggingface_hub.hf_hub_download, endpoint=endpoint, token=False
        )
        try:
            with (
                mock.patch.object(huggingface_hub, "hf_hub_download", download),
                mock.patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", False),
            ):
                yield
        finally:
            server.shutdown()
