{{- $role := ternary "ClusterRole" "Role" (empty .Values.watchNamespace) }}
{{- $name := printf "%s-models-%s" (include "kvroute.name" .) .Release.Namespace }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kvroute.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}
metadata:
  name: {{ $name }}
  {{- with .Values.watchNamespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels:
    {{- include "kvroute.labels" . | nindent 4 }}
rules:
  - apiGroups: [kvroute.dev]
    resources: [routedmodels, modelendpoints]
    verbs: [list, watch]
  - apiGroups: [kvroute.dev]
    resources: [routedmodels/status, modelendpoints/status]
    verbs: [patch]
  {{- range $group, $resource := dict "apps" "deployments" "" "services, configmaps" "policy" "poddisruptionbudgets" "networking.k8s.io" "networkpolicies" "gateway.networking.k8s.io" "httproutes" "inference.networking.k8s.io" "inferencepools" "scheduling.volcano.sh" "podgroups" }}
  - apiGroups: [{{ $group | quote }}]
    resources: [{{ $resource }}]
    verbs: [get, list, watch, create, patch, delete]
  {{- end }}
  # Patched only to set their deletion cost, and to have the kubelet update their ConfigMap.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch]
  # Each model's NATS password. The operator can read no Secret.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  # Listed to learn why a volume does not mount.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}Binding
metadata:
  name: {{ $name }}
  {{- with .Values.watchNamespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels:
    {{- include "kvroute.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $role }}
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "kvroute.name" . }}
    namespace: {{ .Release.Namespace | quote }}
