"""The few fields of Kubernetes objects that doctor reads. Decoding skips all others."""

from datetime import datetime

from msgspec import field

from gpulet.model.base import Value
from gpulet.model.findings import NODE_ANNOTATION

Amounts = dict[str, str]


class Part(Value, frozen=True, omit_defaults=True, gc=False):
    """A large cluster has a million of these, and none is in a cycle."""


class Reference(Part, frozen=True):
    kind: str = ""
    name: str = ""
    namespace: str = ""
    uid: str = ""


class Meta(Part, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    owner_references: tuple[Reference, ...] = ()
    deletion_timestamp: str | None = None


class Condition(Part, frozen=True):
    type: str
    status: str = ""
    message: str = ""


class Requirement(Part, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()


class Selector(Part, frozen=True):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()


class NodeSelector(Part, frozen=True):
    node_selector_terms: tuple[Selector, ...] = ()


class NodeAffinity(Part, frozen=True):
    required: NodeSelector | None = field(
        name="requiredDuringSchedulingIgnoredDuringExecution", default=None
    )


class Affinity(Part, frozen=True):
    node_affinity: NodeAffinity = NodeAffinity()


class Toleration(Part, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


class Variable(Part, frozen=True):
    name: str
    value: str = ""
    value_from: Part | None = None


class Resources(Part, frozen=True):
    limits: Amounts = {}
    requests: Amounts = {}
    claims: tuple[Reference, ...] = ()


class Security(Part, frozen=True):
    privileged: bool = False
    run_as_user: int | None = None
    run_as_group: int | None = None
    run_as_non_root: bool | None = None
    fs_group: int | None = None
    supplemental_groups: tuple[int, ...] = ()


class VolumeMount(Part, frozen=True):
    name: str
    mount_path: str
    read_only: bool = False


class Container(Part, frozen=True):
    name: str
    image: str = ""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()
    resources: Resources = Resources()
    security_context: Security = Security()
    volume_mounts: tuple[VolumeMount, ...] = ()
    restart_policy: str = ""

    def variable(self, name: str) -> str | None:
        """`None` if it is unset, or takes its value from elsewhere."""
        last = next((each for each in reversed(self.env) if each.name == name), None)
        return last.value if last and not last.value_from and "$(" not in last.value else None


class Volume(Part, frozen=True):
    name: str
    config_map: Reference | None = None
    secret: Part | None = None
    projected: Part | None = None
    downward_api: Part | None = field(name="downwardAPI", default=None)
    image: Part | None = None

    @property
    def is_always_read_only(self) -> bool:
        sources = (self.config_map, self.secret, self.projected, self.downward_api, self.image)
        return any(source is not None for source in sources)


class ClaimUse(Part, frozen=True):
    name: str
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class PodSpec(Part, frozen=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    node_name: str = ""
    host_network: bool = False
    node_selector: dict[str, str] = {}
    affinity: Affinity = Affinity()
    tolerations: tuple[Toleration, ...] = ()
    scheduling_gates: tuple[Reference, ...] = ()
    runtime_class_name: str = ""
    security_context: Security = Security()
    overhead: Amounts = {}
    volumes: tuple[Volume, ...] = ()
    resource_claims: tuple[ClaimUse, ...] = ()

    @property
    def all_containers(self) -> tuple[Container, ...]:
        return self.init_containers + self.containers


class Stop(Part, frozen=True):
    reason: str = ""
    message: str = ""
    exit_code: int = 0


class Run(Part, frozen=True):
    started_at: datetime | None = None


class ContainerState(Part, frozen=True):
    running: Run = Run()
    waiting: Stop | None = None
    terminated: Stop | None = None


class ContainerStatus(Part, frozen=True):
    name: str
    ready: bool = False
    state: ContainerState = ContainerState()
    last_state: ContainerState = ContainerState()

    @property
    def failures(self) -> list[Stop]:
        """Why it does not run: nothing if it does, has finished, or is only starting."""
        waiting = self.state.waiting
        ended = self.last_state.terminated if waiting else self.state.terminated
        stuck = [waiting] if waiting and waiting.message else []
        return stuck + ([ended] if ended and ended.exit_code else [])


class PodStatus(Part, frozen=True):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    start_time: datetime | None = None
    conditions: tuple[Condition, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[ClaimUse, ...] = ()
    extended_resource_claim_status: Part | None = None


class Pod(Part, frozen=True):
    metadata: Meta
    spec: PodSpec
    status: PodStatus = PodStatus()

    @property
    def path(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def subject(self) -> str:
        return f"pod/{self.path}"

    @property
    def owner(self) -> Reference:
        return next(iter(self.metadata.owner_references), Reference())

    @property
    def statuses(self) -> tuple[ContainerStatus, ...]:
        return self.status.init_container_statuses + self.status.container_statuses

    @property
    def has_ended(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def is_unscheduled(self) -> bool:
        return not (self.spec.node_name or self.has_ended or self.metadata.deletion_timestamp)

    @property
    def is_failing(self) -> bool:
        return any(status.failures for status in self.statuses)

    @property
    def may_lack_sandbox(self) -> bool:
        return all(s.state.waiting and not s.state.waiting.message for s in self.statuses)


class Taint(Part, frozen=True):
    key: str
    effect: str
    value: str = ""

    def __str__(self) -> str:
        return f"{self.key}{'=' if self.value else ''}{self.value}:{self.effect}"


class Annotations(Part, frozen=True):
    report: str = field(name=NODE_ANNOTATION, default="")


class NodeMeta(Part, frozen=True):
    name: str
    labels: dict[str, str] = {}
    annotations: Annotations = Annotations()


class NodeSpec(Part, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeInfo(Part, frozen=True):
    boot_id: str = field(name="bootID", default="")
    kernel_version: str = ""
    kubelet_version: str = ""
    container_runtime_version: str = ""


class NodeStatus(Part, frozen=True):
    capacity: Amounts = {}
    allocatable: Amounts = {}
    conditions: tuple[Condition, ...] = ()
    node_info: NodeInfo = NodeInfo()


class Node(Part, frozen=True):
    metadata: NodeMeta
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def subject(self) -> str:
        return f"node/{self.name}"


class Template(Part, frozen=True):
    spec: PodSpec = PodSpec()


class WorkloadSpec(Part, frozen=True):
    template: Template = Template()
    selector: Selector = Selector()
    replicas: int = 0
    suspend: bool = False


class WorkloadStatus(Part, frozen=True):
    replicas: int = 0
    desired_number_scheduled: int = 0
    current_number_scheduled: int = 0
    active: int = 0
    conditions: tuple[Condition, ...] = ()


class Workload(Part, frozen=True):
    """A Deployment, ReplicaSet, StatefulSet, DaemonSet or Job."""

    metadata: Meta
    kind: str = ""
    spec: WorkloadSpec = WorkloadSpec()
    status: WorkloadStatus = WorkloadStatus()

    @property
    def subject(self) -> str:
        return f"{self.kind.lower()}/{self.metadata.namespace}/{self.metadata.name}"

    @property
    def missing_pods(self) -> int:
        status = self.status
        if self.kind == "Job":
            is_over = any(condition.status == "True" for condition in status.conditions)
            return int(not (status.active or is_over or self.spec.suspend))
        wanted = self.spec.replicas + status.desired_number_scheduled
        return max(0, wanted - status.replicas - status.current_number_scheduled)


class Event(Part, frozen=True):
    involved_object: Reference
    reason: str = ""
    message: str = ""
    last_timestamp: datetime | None = None


class RuntimeClass(Part, frozen=True):
    metadata: Meta
    handler: str


class QuotaSpec(Part, frozen=True):
    scopes: tuple[str, ...] = ()
    scope_selector: Part | None = None


class QuotaStatus(Part, frozen=True):
    hard: Amounts = {}
    used: Amounts = {}


class Quota(Part, frozen=True):
    metadata: Meta
    spec: QuotaSpec = QuotaSpec()
    status: QuotaStatus = QuotaStatus()


class ConfigMap(Part, frozen=True):
    data: dict[str, str] = {}
