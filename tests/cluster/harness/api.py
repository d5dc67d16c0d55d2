"""Calls to the API server. A kubectl process for each would use more CPU than the cluster does."""

import functools
import json
import os
import ssl
import threading
import urllib.request
from pathlib import Path

import yaml


@functools.cache
def _connection():
    config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
    cluster = config["clusters"][0]["cluster"]
    context = ssl.create_default_context(cafile=cluster["certificate-authority"])
    return cluster["server"], config["users"][0]["user"]["token"], context


def _open(method, path, body=None, timeout=None):
    server, token, context = _connection()
    content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
    headers = {"Authorization": f"Bearer {token}", "Content-Type": content_type}
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(server + path, data, headers, method=method)
    return urllib.request.urlopen(request, context=context, timeout=timeout)


def call(method, path, body=None):
    with _open(method, path, body, timeout=60) as response:
        return json.load(response)


class Watch:
    """The latest state of every object of one kind, kept current by a thread.

    `on_change` is called in that thread with each state, even one that a poll would miss.
    """

    def __init__(self, path, on_change=lambda item: None):
        self._objects = {}
        self._error = None
        self._is_closed = False
        self._on_change = on_change
        # The server would otherwise end the watch after half an hour or so.
        response = _open("GET", f"{path}?watch=true&timeoutSeconds=604800")
        threading.Thread(target=self._follow, args=(response,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._is_closed = True

    def objects(self):
        """By name."""
        if self._error:
            raise RuntimeError("a watch of the API server broke") from self._error
        return self._objects

    def _follow(self, response):
        try:
            with response:
                for line in response:
                    if self._is_closed:
                        return
                    self._take(json.loads(line))
            raise EOFError("the API server ended the watch")
        except Exception as error:
            self._error = error

    def _take(self, event):
        item = event["object"]
        self._on_change(item)
        # Other threads read the old dictionary meanwhile.
        objects = self._objects | {item["metadata"]["name"]: item}
        if event["type"] == "DELETED":
            del objects[item["metadata"]["name"]]
        self._objects = objects
