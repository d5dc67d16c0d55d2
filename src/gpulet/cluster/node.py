"""Follows the agent's own Node, and keeps it as the agent wishes."""

import asyncio
import logging
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import msgspec
from msgspec.structs import replace

from gpulet.cluster.api import Api, ApiError, Request, api_path, decode
from gpulet.cluster.events import EventRecorder
from gpulet.cluster.retries import Backoff, Problems
from gpulet.model.cluster import Event, NodeState, NodeView, NodeWishes
from gpulet.policy.node_patch import node_patch
from gpulet.system.logs import Notice
from gpulet.system.tasks import Alarm

log = logging.getLogger(__name__)

NODES = api_path("nodes")
RIVAL_WARNING = (
    "another program keeps undoing gpulet's changes to the Node's labels, annotations or taints; "
    "find it with kubectl get node --show-managed-fields -o yaml"
)


class _Metadata(msgspec.Struct, rename="camel"):
    resource_version: str
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _Spec(msgspec.Struct, frozen=True):
    taints: tuple[dict[str, Any], ...] = ()


class _Status(msgspec.Struct, frozen=True):
    allocatable: dict[str, str] = {}


class _Node(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec = _Spec()
    status: _Status = _Status()

    def state(self) -> NodeState:
        view = NodeView(self.metadata.labels, self.metadata.annotations)
        allocatable = frozenset(name for name, n in self.status.allocatable.items() if n != "0")
        return NodeState(self.metadata.resource_version, view, self.spec.taints, allocatable)


class _NodeList(msgspec.Struct):
    metadata: _Metadata
    items: list[_Node]


class NodeClient:
    """Call it on the event loop. Only `run` waits for anything."""

    def __init__(
        self, node_name: str, kubeconfig: str | None, on_node: Callable[[NodeView], None]
    ) -> None:
        self._name = node_name
        self._selector = {"fieldSelector": f"metadata.name={node_name}"}
        self._on_node = on_node
        self._api = Api(kubeconfig)
        self._problems = Problems()
        self._events = EventRecorder(self._api, node_name, self._problems)
        self._node: NodeState | None = None
        self._told: NodeView | None = None
        self._wishes = NodeWishes()
        self._any_change = Alarm()
        self._new_wishes = Alarm()
        self._patch_backoff = Backoff()
        self._rival_notice = Notice(log)

    @property
    def problem(self) -> str | None:
        return self._problems.summary

    def want(self, wishes: NodeWishes) -> None:
        if wishes != self._wishes:
            self._wishes = wishes
            self._patch_backoff.reset()
            self._any_change.ring()
            self._new_wishes.ring()

    def record(self, event: Event) -> None:
        self._events.record(event)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._follow())
            group.create_task(self._maintain())
            group.create_task(self._events.run())

    async def _follow(self) -> None:
        backoff = Backoff()
        while True:
            try:
                await self._list_and_watch()
            except ApiError as error:
                self._problems.report("watch", error)
            await asyncio.sleep(backoff.next_pause())

    async def _list_and_watch(self) -> None:
        node, version = await self._read()
        self._see(node)
        async with self._api.watch(NODES, {**self._selector, "resourceVersion": version}) as events:
            self._problems.clear("watch")
            async for event in events:
                if event.type == "DELETED":
                    self._node = None
                    return
                self._see(decode(event.object, _Node).state())

    async def _read(self) -> tuple[NodeState, str]:
        """The Node, and the version to watch from. The Node's own may have long expired."""
        nodes = decode(await self._api.send(Request("GET", NODES, self._selector)), _NodeList)
        if not nodes.items:
            message = f"the cluster has no Node named {self._name}; check NODE_NAME"
            raise ApiError(message, HTTPStatus.NOT_FOUND)
        return nodes.items[0].state(), nodes.metadata.resource_version

    def _see(self, node: NodeState) -> None:
        earlier, self._node = self._node, node
        if earlier is None or replace(earlier, resource_version=node.resource_version) != node:
            self._any_change.ring()
        if node.view != self._told:
            self._on_node(node.view)
            self._told = node.view

    async def _maintain(self) -> None:
        retry_backoff = Backoff()
        while True:
            if self._node is None or node_patch(self._node, self._wishes) is None:
                self._problems.clear("patch")
                await self._any_change.sleep(None)
                continue
            await self._new_wishes.sleep(0)  # Forget a ring for wishes that are now at hand.
            backoff = retry_backoff
            try:
                if await self._patch():
                    backoff = self._patch_backoff
                self._problems.clear("patch")
            except ApiError as error:
                # After a conflict just try again. A missing Node is for the watch to report.
                if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                    self._problems.report("patch", error)
            pause = backoff.next_pause()
            self._rival_notice.report(RIVAL_WARNING if self._patch_backoff.is_at_longest else None)
            await self._new_wishes.sleep(pause)

    async def _patch(self) -> bool:
        # The watch may lag, even behind our own last patch.
        node, _ = await self._read()
        patch = node_patch(node, self._wishes)
        if patch:
            path = api_path("nodes", self._name)
            await self._api.send(Request("PATCH", path, {"fieldManager": "gpulet"}, patch))
        return patch is not None
