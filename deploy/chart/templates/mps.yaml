{{- /* Stopping this pod ends every MPS client, so neither an upgrade nor an uninstall does. */}}
{{- if include "gpulet.runsMps" . }}
{{- $mps := list . "mps" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpulet.metadata" $mps | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpulet.metadata" $mps | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  selector:
    matchLabels:
      {{- include "gpulet.selector" $mps | nindent 6 }}
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      {{- include "gpulet.podMetadata" $mps | nindent 6 }}
    spec:
      serviceAccountName: {{ include "gpulet.fullname" . }}-mps
      {{- /* The daemons have the driver open, so they leave while it is replaced. */}}
      {{- include "gpulet.nodePod" (list . (include "gpulet.affinityUnlessPaused" . | fromYaml)) | nindent 6 }}
      nodeSelector:
        {{- $wanted := dict "nvidia.com/mps.capable" "true" }}
        {{- merge $wanted (.Values.nodeSelector | default dict) | toYaml | nindent 8 }}
      {{- if .Values.mps.enableHostNetwork }}
      hostNetwork: true
      {{- end }}
      containers:
        - name: mps
          {{- include "gpulet.nodeContainer" . | nindent 10 }}
          args: [mps]
          env:
            {{- include "gpulet.nodeVariables" . | nindent 12 }}
          resources:
            {{- toYaml .Values.mps.resources | nindent 12 }}
          volumeMounts:
            {{- include "gpulet.nodeMounts" . | nindent 12 }}
            # It mounts the clients' /dev/shm here, for the runtime to find.
            - {name: mps, mountPath: {{ quote .Values.mps.root }}, mountPropagation: Bidirectional}
      volumes:
        {{- include "gpulet.nodeVolumes" . | nindent 8 }}
        - name: mps
          hostPath: {path: {{ quote .Values.mps.root }}, type: DirectoryOrCreate}
{{- end }}
