{{- define "kvroute.monitoring.metadata" -}}
name: {{ .Release.Name }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "kvroute.labels" . | nindent 2 }}
  {{- with .Values.monitoring.labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "kvroute.monitoring.metadata" . | nindent 2 }}
spec:
  namespaceSelector:
    {{- if .Values.watchNamespace }}
    matchNames: [{{ .Values.watchNamespace | quote }}]
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchExpressions:
      - {key: kvroute.dev/model, operator: Exists}
  podMetricsEndpoints:
    {{- range list "admin" "sidecar" }}
    - port: {{ . }}
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_label_kvroute_dev_model]
          targetLabel: model
      metricRelabelings:
        # An endpoint's routers name each model's pool NAMESPACE_NAME.
        - {sourceLabels: [pool], regex: "[^_]+_(.+)", targetLabel: model}
        # Usage has a `model` of its own, which Prometheus would rename.
        - {sourceLabels: [exported_model], regex: (.+), targetLabel: model}
        - {action: labeldrop, regex: exported_model}
    {{- end }}
{{- end }}

{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "kvroute.monitoring.metadata" . | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.grafanaDashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvroute.monitoring.metadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  kvroute.json: |
    {{- .Files.Get "files/grafana-dashboard.json" | nindent 4 }}
{{- end }}
