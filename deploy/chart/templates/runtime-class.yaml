{{- with .Values.runtimeClass }}
{{- if .create }}
{{- $found := lookup "node.k8s.io/v1" "RuntimeClass" "" .name }}
{{- $isOurs := include "gpulet.owns" (list $ $found) }}
{{- if and $isOurs (ne $found.handler .handler) }}
{{- fail (printf "runtimeClass.handler: a RuntimeClass cannot change from %s; first run kubectl delete runtimeclass %s" $found.handler .name) }}
{{- end }}
{{- if or $isOurs (not $found) -}}
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: {{ quote .name }}
  labels:
    {{- include "gpulet.labels" (list $ "runtime-class") | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
handler: {{ quote .handler }}
{{- end }}
{{- end }}
{{- end }}
