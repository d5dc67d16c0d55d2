"""One soak: starts the pods, makes the disruptions, and waits for every pod to end."""

import itertools
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from random import Random

from ..harness import api, wait_until
from . import pods
from .disruptions import CONFIG_EDIT, CONTAINERD_RESTART, KUBELET_RESTART, ROLLOUT, Disruptor
from .fleet import STUCK_SECONDS, running_fleet
from .losses import container_statuses, describe, name_of
from .report import Report

# A rollout replaces three agents in turn, so the rest of its round happens while it goes on.
ROUND = (ROLLOUT, KUBELET_RESTART, CONFIG_EDIT, KUBELET_RESTART, CONFIG_EDIT)
ALL_KINDS = (ROLLOUT, KUBELET_RESTART, CONFIG_EDIT, CONTAINERD_RESTART)


def soak(seed, disruptions, kinds=ALL_KINDS):
    """Returns the `Report`. Containerd restarts come on top of that many disruptions."""
    random = Random(seed)
    rounds = plan_rounds(disruptions, kinds, random)
    with running_fleet() as fleet:
        disruptor = Disruptor(fleet, Random(random.random()))
        run = Run(fleet, disruptor, random)
        run.go_through(rounds)
        fleet.judge.check_gpus()
        return Report(seed, fleet, disruptor, run.timeouts, least_pods=len(rounds))


def plan_rounds(count, kinds, random):
    """Every other round also has a containerd restart."""
    counted = [kind for kind in ROUND if kind in kinds] or [CONTAINERD_RESTART]
    order = list(itertools.islice(itertools.cycle(counted), count))
    rounds = [order[start : start + len(ROUND)] for start in range(0, count, len(ROUND))]
    for each in rounds[::2] if CONTAINERD_RESTART in kinds else ():
        each.append(CONTAINERD_RESTART)
    return [random.sample(each, len(each)) for each in rounds]


class Run:
    def __init__(self, fleet, disruptor, random):
        self._fleet, self._disruptor, self._random = fleet, disruptor, random
        self._is_over = threading.Event()
        self.timeouts = []
        """Why the cluster did not get over a disruption. The first ends the soak."""

    def go_through(self, rounds):
        long_running = self._start_long_running_pods()
        with self._arriving_pods():
            try:
                for number, kinds in enumerate(rounds, start=1):
                    self._disrupt(kinds)
                    lost = len(self._fleet.judge.losses)
                    print(f"round {number} of {len(rounds)}: {lost} pods lost so far", flush=True)
            except TimeoutError as error:
                self.timeouts.append(str(error))
        with ThreadPoolExecutor(len(long_running)) as pool:
            list(pool.map(self._delete, long_running))

    def _start_long_running_pods(self):
        # Every node reports the whole machine, so half of each is more than the machine has.
        cpus = math.ceil(len(os.sched_getaffinity(0)) / 2)
        gpu_pods = [
            pods.long_running_pod(f"long-{kind.name}-{node_name}", kind, node_name)
            for kind in pods.KINDS.values()
            for node_name in kind.long_running_on
        ]
        busy = [pods.cpu_bound_pod(f"busy-{n.name}", n.name, cpus) for n in self._fleet.nodes]
        for batch in (gpu_pods, busy):
            for manifest in batch:
                api.call("POST", pods.PODS, manifest)
            for manifest in batch:
                self._await(name_of(manifest), "start", _has_started)
        return [name_of(manifest) for manifest in busy + gpu_pods]

    @contextmanager
    def _arriving_pods(self):
        with ThreadPoolExecutor(len(pods.KINDS) + 1) as pool:
            threads = [
                pool.submit(self._send_pods, kind, Random(self._random.random()))
                for kind in pods.KINDS.values()
            ]
            threads.append(pool.submit(self._keep_logs))
            try:
                yield
            finally:
                self._is_over.set()
            for thread in threads:
                thread.result()

    def _send_pods(self, kind, random):
        """One pod of the kind at a time."""
        for number in itertools.count(1):
            if self._is_over.wait(random.uniform(0, 4)):
                return
            name = f"{kind.name}-{number:04}"
            api.call("POST", pods.PODS, pods.job_pod(name, kind, random.choice([0, 1, 1, 2, 5])))
            if self._await(name, "start", _has_started):
                self._await(name, "end", _has_ended)
            self._delete(name)

    def _keep_logs(self):
        while True:
            self._fleet.logs.open_new_files()
            if self._is_over.wait(1):
                return

    def _delete(self, name):
        api.call("DELETE", f"{pods.PODS}/{name}")
        self._await(name, "go when deleted", lambda pod: pod is None)

    def _await(self, name, step, condition):
        """Whether the pod took the step. If it did not, it is lost."""
        try:
            return wait_until(
                step, lambda: condition(self._fleet.pods().get(name)), timeout_seconds=STUCK_SECONDS
            )
        except TimeoutError:
            pod = self._fleet.pods()[name]
            why = f"it did not {step} in {STUCK_SECONDS} s: {describe(pod)}"
            self._fleet.judge.lose(pod, "was stuck", why)
            return False

    def _disrupt(self, kinds):
        disruptor = self._disruptor
        actions = {
            KUBELET_RESTART: disruptor.restart_kubelet,
            CONFIG_EDIT: disruptor.edit_config,
            CONTAINERD_RESTART: disruptor.restart_containerd,
        }
        with ThreadPoolExecutor(1) as pool:
            rollouts = [pool.submit(disruptor.roll_out) for kind in kinds if kind == ROLLOUT]
            for kind in kinds:
                if kind != ROLLOUT:
                    # The pause moves each disruption against the pods' and the rollout's steps.
                    self._is_over.wait(self._random.uniform(0, 2))
                    actions[kind]()
            for rollout in rollouts:
                rollout.result()


def _has_ended(pod):
    return bool(pod) and pod["status"]["phase"] in ("Succeeded", "Failed")


def _has_started(pod):
    if _has_ended(pod):
        return True
    states = [each["state"] for each in container_statuses(pod)] if pod else []
    return bool(states) and not any("waiting" in state for state in states)
