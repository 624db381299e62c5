# The operator would make this itself, but then it would outlive the release.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  {{- include "kvroute.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "kvroute.metadata" . | nindent 2 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "kvroute.name" . }}]
    verbs: [get, update]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "kvroute.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "kvroute.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "kvroute.name" . }}
    namespace: {{ .Release.Namespace | quote }}
