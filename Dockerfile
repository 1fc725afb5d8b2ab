ARG BASE_IMAGE=debian:bookworm-20250908-slim
FROM ${BASE_IMAGE}

LABEL org.opencontainers.image.title="parkdx" \
      org.opencontainers.image.description="Tells Parkinson's disease, MSA and PSP apart from PET, SPECT and MRI" \
      org.opencontainers.image.licenses="Apache-2.0"

RUN apt-get update \
 && apt-get install -y --no-install-recommends python3-venv ca-certificates \
 && rm -rf /var/lib/apt/lists/*

# Code is compiled for x86-64-v3 and not for the building machine, so that the cache holds on any
# host. The host's own Python packages stay out, though Apptainer mounts the home folder.
ENV PATH=/opt/venv/bin:$PATH \
    LANG=C.UTF-8 \
    NUMBA_CPU_NAME=x86-64-v3 \
    NUMBA_CPU_FEATURES=+avx2 \
    PYTHONNOUSERSITE=1 \
    PYTHONPATH=

COPY pyproject.toml constraints.txt README.md LICENSE /opt/source/
COPY bids_app /opt/source/bids_app

# The optional secret is a CA bundle, for building behind a proxy that inspects TLS.
RUN --mount=type=secret,id=ca \
    if [ -s /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca; fi \
 && python3 -m venv /opt/venv \
 && pip install --no-cache-dir --constraint /opt/source/constraints.txt "/opt/source[cluster]" \
 && rm -rf /opt/source

# numba checks its cache against the times of our source files, which image formats round. So they
# are fixed first, and the caches filled after.
RUN package=$(python -c "import bids_app; print(bids_app.__path__[0])") \
 && find "$package" -name '*.py' -exec touch -d @1700000000 {} + \
 && python -m compileall -q -f "$package" \
 && PARKDX_CACHE_DIR=/opt/parkdx-cache python -m bids_app.simulation.warm \
 && chmod -R a+rX /opt/parkdx-cache
ENV PARKDX_CACHE_SEED=/opt/parkdx-cache

ENTRYPOINT ["parkdx"]
