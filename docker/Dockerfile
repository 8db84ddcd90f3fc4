# From the repository's root:
#   docker build -f docker/Dockerfile -t trueodds:cpu .
#   docker build -f docker/Dockerfile --target cuda -t trueodds:cuda .

FROM python:3.11-slim-bookworm AS base
# Any uid may run the image, and it has no home, so each cache is named. torch would ask for a user's name for its own.
ENV PATH=/opt/trueodds/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin \
    HF_HOME=/data/huggingface \
    NUMBA_CACHE_DIR=/data/numba \
    TRITON_CACHE_DIR=/data/triton \
    CUDA_CACHE_PATH=/data/cuda \
    XDG_CACHE_HOME=/data/cache \
    TORCHINDUCTOR_CACHE_DIR=/tmp/torchinductor \
    HF_HUB_DISABLE_TELEMETRY=1 \
    TRUEODDS_HOST=0.0.0.0
RUN python3 -m venv /opt/trueodds && mkdir -p /data && chmod 1777 /data
COPY constraints.txt docker/healthcheck.py /opt/trueodds/
VOLUME /data
EXPOSE 8000
# The first start downloads the model and compiles the kernels.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m CMD ["python", "/opt/trueodds/healthcheck.py"]
ENTRYPOINT ["trueodds", "serve"]

FROM base AS cuda
# PyPI's torch brings CUDA's libraries, and the NVIDIA Container Toolkit the driver. Triton needs a C compiler.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TRUEODDS_DEVICE=cuda
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir -c /opt/trueodds/constraints.txt torch
COPY . /src
RUN pip install --no-cache-dir -c /opt/trueodds/constraints.txt /src
USER 10001:10001

FROM base AS cpu
# PyTorch's own index has the build without CUDA, which is gigabytes smaller. Empty means pip's usual index.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} -c /opt/trueodds/constraints.txt torch
COPY . /src
RUN pip install --no-cache-dir -c /opt/trueodds/constraints.txt /src
USER 10001:10001
