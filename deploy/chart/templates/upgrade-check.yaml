{{- /* An edit to a ConfigMap restarts no pod, so --wait alone would pass any typo. This hook has
the new image read the new files, before the upgrade changes anything. */}}
{{- if and .Release.IsUpgrade (or .Values.config.map .Values.migManager.configs) }}
{{- $check := list . "upgrade-check" }}
{{- $arguments := list }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpulet.metadata" $check | nindent 2 }}
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data:
  {{- range $name, $file := .Values.config.map }}
  {{- $key := printf "config.map.%s" $name }}
  {{- dict $key (include "gpulet.configText" $file) | toYaml | nindent 2 }}
  {{- $arguments = append $arguments (printf "--config=%s" $key) }}
  {{- end }}
  {{- with .Values.migManager.configs }}
  migManager.configs: |
    {{- dict "version" "v1" "mig-configs" . | toYaml | nindent 4 }}
  {{- $arguments = append $arguments "--mig-layouts=migManager.configs" }}
  {{- end }}
---
apiVersion: v1
kind: Pod
metadata:
  {{- include "gpulet.metadata" $check | nindent 2 }}
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
    # A mesh's sidecar would keep the pod from ending.
    sidecar.istio.io/inject: "false"
    linkerd.io/inject: disabled
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  {{- /* It runs where the operator would, or on GPU nodes if the cluster has no others. */}}
  {{- $tolerations := concat (.Values.operator.tolerations | default list) (.Values.tolerations | default list) }}
  {{- with .Values.startupTaint }}
  {{- $tolerations = append $tolerations (dict "key" . "operator" "Exists") }}
  {{- end }}
  {{- range $field, $value := dict
    "imagePullSecrets" .Values.imagePullSecrets
    "nodeSelector" .Values.operator.nodeSelector
    "tolerations" $tolerations
  }}
  {{- if $value }}
  {{- dict $field $value | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  containers:
    - name: check
      image: {{ include "gpulet.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command: [python3, -P, -m, gpulet.cli.upgrade_check]
      args:
        {{- toYaml $arguments | nindent 8 }}
      workingDir: /values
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
        {{- toYaml .Values.operator.resources | nindent 8 }}
      volumeMounts:
        - {name: values, mountPath: /values, readOnly: true}
  volumes:
    - name: values
      configMap: {name: {{ include "gpulet.fullname" . }}-upgrade-check}
{{- end }}
