# Targets: `serve` (the default: CPU, no PyTorch), `serve-gpu` and `train`.

FROM python:3.11-slim AS source
ENV PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY pyproject.toml requirements.lock README.md ./
COPY core core
COPY service service
COPY training/clickscore_training training/clickscore_training

FROM source AS build-serve
RUN python -m venv /opt/venv && /opt/venv/bin/pip install -c requirements.lock '.[s3]'

# The two ONNX Runtime packages write to the same folder, so the CPU one must go first.
FROM build-serve AS build-serve-gpu
RUN /opt/venv/bin/pip uninstall --yes onnxruntime \
    && /opt/venv/bin/pip install -c requirements.lock "onnxruntime-gpu[cuda,cudnn]==$(sed -n 's/^onnxruntime==//p' requirements.lock)"

FROM build-serve AS build-train
RUN /opt/venv/bin/pip install -c requirements.lock '.[train]'

FROM python:3.11-slim AS base
RUN useradd --uid 10001 --create-home clickscore
ENV PATH=/opt/venv/bin:$PATH ORT_DISABLE_TELEMETRY=1 CLICKSCORE_REPOSITORY=/models
ENTRYPOINT ["clickscore"]

FROM base AS train
# LightGBM needs OpenMP.
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
COPY --from=build-train /opt/venv /opt/venv
ENV CLICKSCORE_WORK=/tmp/clickscore MPLCONFIGDIR=/tmp/matplotlib TORCHINDUCTOR_CACHE_DIR=/tmp/torch
USER 10001
WORKDIR /data
CMD ["--help"]

FROM base AS serving
ENV CLICKSCORE_HOST=0.0.0.0 CLICKSCORE_PORT=8000
USER 10001
EXPOSE 8000
HEALTHCHECK --interval=5s --timeout=3s --start-period=60s \
    CMD ["python", "-c", "import os, urllib.request as r; r.urlopen('http://127.0.0.1:%s/readyz' % os.environ['CLICKSCORE_PORT'])"]
CMD ["serve"]

FROM serving AS serve-gpu
COPY --from=build-serve-gpu /opt/venv /opt/venv
ENV CLICKSCORE_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM serving AS serve
COPY --from=build-serve /opt/venv /opt/venv
