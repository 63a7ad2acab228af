apiVersion: v2
name: sliceway
description: One large language model across TPU, GPU or CPU hosts, on KubeRay
type: application
version: 0.1.0
appVersion: 0.1.0
