{{/* The matchConditions that pick out the agent's requests, for each admission policy.

A user name would hold the namespace and the account's name, and Kustomize changes those without
looking into an expression. It does keep a binding's subjects true, so the agent is whoever is
bound to the marker role. The verb that no role grants tells that from a wildcard. */}}
{{- define "gpulet.isAgent" -}}
{{- $marker := printf "authorizer.group('gpulet.io').resource('agents').subresource('%s')" (include "gpulet.fullname" .) -}}
- name: is-an-agent
  expression: >-
    request.userInfo.username.startsWith('system:serviceaccount:')
    && {{ $marker }}.check('be').allowed()
    && !{{ $marker }}.check('never-granted').allowed()
{{- end }}
