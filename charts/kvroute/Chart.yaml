apiVersion: v2
name: kvroute
description: KV-cache-aware routing for vLLM, SGLang and TensorRT-LLM
type: application
version: 0.1.0
appVersion: 0.1.0
# Native sidecar containers are on by default from 1.29.
kubeVersion: ">=1.29.0-0"
