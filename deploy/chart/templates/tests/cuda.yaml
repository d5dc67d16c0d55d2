{{- $test := list . "test" }}
{{- $usesClaim := include "gpulet.test.usesClaim" . }}
{{- $config := include "gpulet.test.config" . | fromYaml }}
{{- $strategies := .Values.deviceListStrategy | default (($config.flags).plugin).deviceListStrategy | default list }}
{{- if $usesClaim -}}
# Not a hook: `helm test --logs` takes every test hook for a pod.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  {{- include "gpulet.metadata" $test | nindent 2 }}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          firstAvailable:
            - {name: whole, deviceClassName: gpu.nvidia.com}
            - {name: mig, deviceClassName: mig.nvidia.com}
---
{{ end -}}
apiVersion: v1
kind: Pod
metadata:
  {{- include "gpulet.metadata" $test | nindent 2 }}
  annotations:
    helm.sh/hook: test
    # The pod stays until the next test, so that its log can be read.
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  # CUDA can hang on a broken GPU.
  activeDeadlineSeconds: 240
  automountServiceAccountToken: false
  enableServiceLinks: false
  {{- if and (.Values.runtimeClass).create (regexMatch "envvar|volume-mounts" (join "," $strategies)) }}
  runtimeClassName: {{ quote .Values.runtimeClass.name }}
  {{- end }}
  {{- range $field := list "affinity" "imagePullSecrets" "nodeSelector" "tolerations" }}
  {{- with get $.Values $field }}
  {{- dict $field . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  {{- if $usesClaim }}
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: {{ include "gpulet.fullname" . }}-test}
  {{- end }}
  containers:
    - name: cuda
      image: {{ include "gpulet.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args: [validate]
      terminationMessagePolicy: FallbackToLogsOnError
      # With no privilege and no volume, it has only what any pod is given with its GPU.
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        readOnlyRootFilesystem: true
        seccompProfile: {type: RuntimeDefault}
      resources:
        requests: {cpu: 10m, memory: 64Mi}
        limits:
          memory: 1Gi
        {{- if $usesClaim }}
        claims: [{name: gpu}]
        {{- else }}
          {{ include "gpulet.test.resource" . | quote }}: 1
        {{- end }}
