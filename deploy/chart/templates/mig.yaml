{{- with .Values.migManager.configs -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpulet.metadata" (list $ "mig") | nindent 2 }}
data:
  config.yaml: |
    {{- dict "version" "v1" "mig-configs" . | toYaml | nindent 4 }}
{{- end }}
