# The whole stack on one machine. Put five secrets, of letters and digits, in infra/.env:
# POSTGRES_PASSWORD, S3_SECRET_KEY, RAY_AUTH_TOKEN, MIXLAB_API_TOKEN and MIXLAB_UI_PASSWORD.
# Add HF_TOKEN there for gated models and data. Then:
#   docker compose -f infra/compose.yaml up --build
name: mixlab

services:
  mixlab:
    build: {context: .., dockerfile: infra/Dockerfile}
    command:
      - mixlab
      - serve
      - --host=0.0.0.0
      - --public-host=${PUBLIC_HOST:-localhost}
      - --prefect-port=4200
      - --mlflow-port=5000
    environment:
      MIXLAB_DATABASE_URL: postgresql://mixlab:${POSTGRES_PASSWORD:?}@postgres:5432/mixlab
      MIXLAB_ARTIFACTS: s3://mixlab/artifacts
      MIXLAB_DATA_ROOTS: /data,s3://mixlab/corpora
      MIXLAB_API_TOKEN: ${MIXLAB_API_TOKEN:?}
      MIXLAB_UI_PASSWORD: ${MIXLAB_UI_PASSWORD:?}
      RAY_AUTH_MODE: token
      RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?}
      HF_TOKEN: ${HF_TOKEN:-}
      AWS_ENDPOINT_URL: http://s3:8333
      AWS_ACCESS_KEY_ID: mixlab
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?}
      AWS_DEFAULT_REGION: us-east-1
      AWS_EC2_METADATA_DISABLED: "true"
      NO_PROXY: &no-proxy s3,${NO_PROXY:-} # Docker may hand the host's proxy to its containers.
      no_proxy: *no-proxy
    # Set BIND=0.0.0.0 and PUBLIC_HOST to let other machines in.
    ports:
      - ${BIND:-127.0.0.1}:8000:8000
      - ${BIND:-127.0.0.1}:4200:4200
      - ${BIND:-127.0.0.1}:5000:5000 # MLflow, which also sends the models: S3 needs no port.
    volumes:
      - home:/var/lib/mixlab # This holds MLflow's registry, so back it up.
      - ${DATA:-./data}:/data:ro
    # gpus: all # with the NVIDIA Container Toolkit
    shm_size: 2gb
    init: true
    stop_grace_period: 60s
    restart: unless-stopped
    healthcheck:
      test: [CMD, wget, --no-proxy, -qO-, "http://127.0.0.1:8000/healthz"]
      start_period: 2m
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: mixlab
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes:
      - postgres:/var/lib/postgresql/data
    restart: unless-stopped
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mixlab]
      interval: 2s
      retries: 30

  s3:
    image: chrislusf/seaweedfs:4.18
    command:
      - server
      - -dir=/data
      - -ip=s3
      - -master.telemetry=false
      - -volume.max=0
      - -s3
      - -s3.config=/etc/seaweedfs/s3.json
      - -s3.port.iceberg=0
      - -disableHttp # of the master and the filer
    # A container's ports can be reached from its host, whether or not they are published.
    environment:
      WEED_JWT_SIGNING_KEY: &signing ${S3_SECRET_KEY:?}
      WEED_JWT_SIGNING_READ_KEY: *signing
      WEED_JWT_FILER_SIGNING_KEY: *signing
      WEED_JWT_FILER_SIGNING_READ_KEY: *signing
    configs:
      - {source: s3, target: /etc/seaweedfs/s3.json}
    volumes:
      - s3:/data
    restart: unless-stopped

  bucket:
    image: chrislusf/seaweedfs:4.18
    entrypoint: [sh, -c]
    command:
      - |
        until echo s3.bucket.list | weed shell -master=s3:9333 | grep -qw mixlab; do
          echo 's3.bucket.create -name mixlab' | weed shell -master=s3:9333
          sleep 2
        done
    depends_on: [s3]

configs:
  s3:
    content: |
      {"identities": [{"name": "mixlab", "actions": ["Admin", "Read", "Write", "List"],
        "credentials": [{"accessKey": "mixlab", "secretKey": "${S3_SECRET_KEY:?}"}]}]}

volumes:
  home:
  postgres:
  s3:
