{{- if .Values.config.map -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpulet.metadata" (list . "agent") | nindent 2 }}
data:
  {{- range $name, $file := .Values.config.map }}
  {{- dict $name (include "gpulet.configText" $file) | toYaml | nindent 2 }}
  {{- end }}
{{- end }}
