# From the repository's root:
#   docker build -f workers/deploy/Dockerfile -t gpuflow:cu13 .
# CUDA comes as wheels, and the driver from the host, through NVIDIA's container toolkit.
FROM python:3.11-slim

# The CPU device compiles its kernels when it runs them.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 gpuflow

# cu13, cu12, or empty for the CPU alone.
ARG EXTRA=cu13
RUN --mount=type=bind,target=/source,readwrite \
    pip install --no-cache-dir --constraint /source/constraints.txt "/source${EXTRA:+[$EXTRA]}"

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /home/gpuflow
CMD ["gpuflow", "info"]
