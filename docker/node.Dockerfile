# From the project's root: docker build -f docker/node.Dockerfile .
# torch's Linux wheel brings the CUDA libraries, and NVIDIA's container toolkit brings the driver.
FROM python:3.12-slim-bookworm
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility RDZV_HOME=/data/home

COPY . /src
# hadolint ignore=DL3013
RUN pip install --no-cache-dir torch==2.13.0 /src \
    && useradd --uid 1000 --create-home rdzv \
    && install -d -o rdzv -g rdzv /data /data/home /data/home/pairings

USER 1000:1000
WORKDIR /data
VOLUME /data
# A node that has reached its coordinator holds a connection to it.
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "import psutil, sys; sys.exit(not any(c.status == 'ESTABLISHED' and c.raddr.port == 2379 for c in psutil.net_connections('tcp')))"]
ENTRYPOINT ["torchrun", "--rdzv_backend=etcd"]
