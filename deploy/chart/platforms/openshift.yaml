# OpenShift. The driver comes from a driver container or a layered RHCOS image.
rbac:
  securityContextConstraints: privileged
podAnnotations:
  openshift.io/required-scc: privileged
podSecurityContext:
  seLinuxOptions: {type: spc_t, level: s0}
runtimeClass:
  # The default runtime since OpenShift 4.18. Before that, use runc.
  handler: crun
