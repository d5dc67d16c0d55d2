# Values, most of them from NVIDIA's device plugin chart, that are accepted and have no effect, each with the reason.
allowDefaultNamespace: any namespace will do
cdi.featureFlags: gpulet's CDI specs have no hooks
cdi.nvidiaHookPath: gpulet's CDI specs have no hooks
gfd.enabled: the agent always writes the labels
gfd.enableHostNetwork: the labels need no pod of their own
gfd.nameOverride: the labels need no pod of their own
gfd.namespaceOverride: the labels need no pod of their own
gfd.securityContext: the labels need no pod of their own
gfd.sleepInterval: labels are written as soon as they change
mps.enableHostPID: the MPS daemons always run in the host's PID namespace
nfd: the agent needs no Node Feature Discovery, and this chart installs none
runtimeClassName: the agent runs on the ordinary runtime
securityContext: the agent has to be privileged
selectorLabelsOverride: gpulet's DaemonSets have selectors of their own
selinux.labelStateDir: the agent labels what containers read, wherever SELinux is on
