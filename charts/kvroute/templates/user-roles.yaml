{{- /* A namespace's viewers, editors and admins may do the same with kvroute's resources. */}}
{{- if empty .Values.watchNamespace }}
{{- range $access := list "view" "edit" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "kvroute.name" $ }}-{{ $access }}-{{ $.Release.Namespace }}
  labels:
    {{- include "kvroute.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    {{- if eq $access "view" }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    {{- end }}
rules:
  - apiGroups: [kvroute.dev]
    resources: [routedmodels, routedmodels/scale, modelendpoints]
    {{- if eq $access "view" }}
    verbs: [get, list, watch]
    {{- else }}
    verbs: [create, update, patch, delete, deletecollection]
    {{- end }}
{{- end }}
{{- end }}
