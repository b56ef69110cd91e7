# One image for `mixlab serve` and for Ray's nodes, which must all run the same code.
# Build it with: docker build -f infra/Dockerfile -t mixlab .
FROM python:3.11-slim-bookworm

# Triton and torch.compile need a compiler, and the health check of Compose needs wget.
# NCCL needs libibverbs and its drivers for RDMA; `ibv_devinfo` lists the adapters that it sees.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        g++ wget libibverbs1 ibverbs-providers ibverbs-utils \
    && rm -rf /var/lib/apt/lists/*

ARG PACKAGE=/opt/mixlab
COPY . /opt/mixlab
RUN pip install --no-cache-dir --constraint /opt/mixlab/constraints.txt "$PACKAGE" \
    && useradd --create-home --uid 1000 mixlab \
    && chmod 755 /home/mixlab \
    && install --directory --owner mixlab /var/lib/mixlab

USER 1000
WORKDIR /home/mixlab
# Without this file, a Ray head asks the cloud providers' metadata addresses where it runs.
RUN echo '{}' > ray_bootstrap_config.yaml
# Some clouds, such as GKE, mount NVIDIA's driver in /usr/local/nvidia.
ENV MIXLAB_HOME=/var/lib/mixlab \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin \
    HF_HOME=/var/lib/mixlab/huggingface \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled
EXPOSE 8000 4200 5000
CMD ["mixlab", "serve", "--host", "0.0.0.0", "--prefect-port", "4200", "--mlflow-port", "5000"]
