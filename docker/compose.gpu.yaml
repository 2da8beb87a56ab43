# Gives the nodes this machine's NVIDIA cards: add -f docker/compose.gpu.yaml after -f docker/compose.yaml
services:
  node:
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
