{{- if and .Values.priorityClassQuota .Values.priorityClassName -}}
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "gpulet.metadata" (list . "priority") | nindent 2 }}
spec:
  # It only has to exist.
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ quote .Values.priorityClassName }}]}
{{- end }}
