{{- /* Deleting a CRD deletes its objects, so it is kept. NVIDIA's own is left as it is. */}}
{{- if and .Values.operator.enabled .Values.operator.createCRD }}
{{- $name := "clusterpolicies.nvidia.com" }}
{{- $found := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $name }}
{{- if or (not $found) (include "gpulet.owns" (list $ $found)) -}}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpulet.labels" (list $ "operator") | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: nvidia.com
  scope: Cluster
  names: {kind: ClusterPolicy, listKind: ClusterPolicyList, plural: clusterpolicies, singular: clusterpolicy}
  versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Status, type: string, jsonPath: .status.state}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              description: As for NVIDIA's GPU operator. The status names each field that has no effect.
              type: object
              x-kubernetes-preserve-unknown-fields: true
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
{{- end }}
{{- end }}
