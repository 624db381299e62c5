{{- define "kvroute.name" -}}
{{ .Release.Name }}-operator
{{- end }}

{{- define "kvroute.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "kvroute.selector" -}}
app.kubernetes.io/name: kvroute
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: operator
{{- end }}

{{- define "kvroute.labels" -}}
{{ include "kvroute.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* For an object in the release's namespace that is named after the operator. */}}
{{- define "kvroute.metadata" -}}
name: {{ include "kvroute.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "kvroute.labels" . | nindent 2 }}
{{- end }}
