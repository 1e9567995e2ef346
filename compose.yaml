# The official Triton container with its native DALI and TensorRT backends. See docs/deployment.md.
services:
  unspool:
    build:
      context: .
      dockerfile: docker/Dockerfile
    image: unspool:0.2.0
    init: true
    restart: unless-stopped
    ports:
      - "${UNSPOOL_BIND:-127.0.0.1}:8000:8000"  # HTTP
      - "${UNSPOOL_BIND:-127.0.0.1}:8001:8001"  # gRPC
      - "${UNSPOOL_BIND:-127.0.0.1}:8002:8002"  # metrics
    environment:
      - UNSPOOL_SECRET
    volumes:
      - cache:/var/cache/unspool
      - ${UNSPOOL_MODELS:-./models}:/models:ro  # your own, such as `unspool add-model` writes
    # Every input and result of a Python model passes through /dev/shm. Only the pages in use take memory.
    shm_size: 16gb
    ulimits:
      memlock: -1
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu, compute, utility, video]

volumes:
  cache:
