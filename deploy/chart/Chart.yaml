apiVersion: v2
name: epd
description: An OpenAI-compatible multimodal server whose encoders scale apart from its language model
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
