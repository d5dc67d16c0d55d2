{{- if .Values.operator.enabled }}
{{- $operator := list . "operator" }}
{{- $name := include "gpulet.fullname" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpulet.metadata" $operator | nindent 2 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels:
      {{- include "gpulet.selector" $operator | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gpulet.labels" $operator | nindent 8 }}
        nvidia.com/gpu-driver-upgrade-drain.skip: "true"
    spec:
      serviceAccountName: {{ $name }}-operator
      enableServiceLinks: false
      {{- /* It may have only GPU nodes to run on, whose startup taint stays until it has acted. */}}
      {{- $tolerations := .Values.operator.tolerations | default list }}
      {{- with .Values.startupTaint }}
      {{- $tolerations = append $tolerations (dict "key" . "operator" "Exists") }}
      {{- end }}
      {{- range $field, $value := dict
        "affinity" .Values.operator.affinity
        "imagePullSecrets" .Values.imagePullSecrets
        "nodeSelector" .Values.operator.nodeSelector
        "priorityClassName" .Values.priorityClassName
        "tolerations" $tolerations
      }}
      {{- if $value }}
      {{- dict $field $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: operator
          image: {{ include "gpulet.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - operator
            - --release={{ $name }}
            - --release-namespace={{ include "gpulet.namespace" . }}
            {{- with include "gpulet.configMapName" . }}
            - --config-map={{ . }}
            {{- end }}
            {{- with .Values.config.default }}
            - {{ printf "--default-config=%s" . | quote }}
            {{- end }}
          securityContext:
            runAsNonRoot: true
            {{- if not .Values.rbac.securityContextConstraints }}
            runAsUser: 65532
            {{- end }}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml .Values.operator.resources | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
{{- end }}
