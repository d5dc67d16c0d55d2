{{- if .Values.operator.enabled }}
{{- $operator := list . "operator" }}
{{- $name := include "gpulet.fullname" . }}
{{- $namespace := include "gpulet.namespace" . | quote -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpulet.metadata" $operator | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpulet.clusterMetadata" $operator | nindent 2 }}
rules:
  - {apiGroups: [nvidia.com], resources: [clusterpolicies], verbs: [list, watch]}
  - {apiGroups: [nvidia.com], resources: [clusterpolicies/status], verbs: [patch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [apps], resources: [deployments], resourceNames: [gpu-operator], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "gpulet.clusterMetadata" $operator | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-operator}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-operator, namespace: {{ $namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpulet.metadata" $operator | nindent 2 }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [patch, delete]}
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch, create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $name }}-policy], verbs: [update]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}-operator], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpulet.metadata" $operator | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-operator}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-operator, namespace: {{ $namespace }}}
---
{{- /* The drivers outlast an uninstall, and need these to come back after a reboot. */}}
{{- $driver := list . "driver" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpulet.metadata" $driver | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
automountServiceAccountToken: false
{{- with .Values.rbac.securityContextConstraints }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpulet.metadata" $driver | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
rules:
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [{{ quote . }}]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpulet.metadata" $driver | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-driver}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-driver, namespace: {{ $namespace }}}
{{- end }}
{{- end }}
