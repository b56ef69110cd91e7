# One image for `mixlab serve` and for Ray's nodes, which must all run the same code.
# Build it from the repository's root: docker build -f infra/Dockerfile -t mixlab .
FROM python:3.11-slim-bookworm

# Triton and torch.compile need a compiler, and KubeRay's probes need wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/mixlab
RUN pip install --no-cache-dir --constraint /opt/mixlab/constraints.txt /opt/mixlab \
    && useradd --create-home --uid 1000 mixlab \
    && install --directory --owner mixlab /var/lib/mixlab

USER 1000
WORKDIR /home/mixlab
ENV MIXLAB_HOME=/var/lib/mixlab
EXPOSE 8000 4200 5000
CMD ["mixlab", "serve", "--host", "0.0.0.0", "--prefect-port", "4200", "--mlflow-port", "5000"]
