# From the project's root: docker build -f docker/coordinator.Dockerfile .
FROM python:3.12-slim-bookworm
ENV RDZV_HOME=/data/home

# Debian keeps only its newest build of a package, so a pinned one would stop working.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends etcd-server \
    && rm -rf /var/lib/apt/lists/*

COPY . /src
# Every dependency but torch, which the coordinator never loads.
# hadolint ignore=DL3013
RUN sed -i '/"torch>=/d' /src/pyproject.toml \
    && pip install --no-cache-dir /src \
    && useradd --uid 1000 --create-home rdzv \
    && install -d -o rdzv -g rdzv /data /data/home /data/home/pairings

USER 1000:1000
WORKDIR /data
VOLUME /data
EXPOSE 2379 2389 6006
# Its own machine is paired already, so this only asks the hub and etcd for an answer.
HEALTHCHECK --interval=5s --timeout=5s --start-period=15s \
    CMD ["rdzv", "pair", "--endpoint=127.0.0.1:2379"]
ENTRYPOINT ["rdzv", "serve", "--tensorboard-host=0.0.0.0"]
