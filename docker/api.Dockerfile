# The API. It runs no kernels; NVRTC is for compiling exports.
FROM python:3.12-slim-bookworm AS build
COPY . /source
RUN python -m venv /opt/loomtune && /opt/loomtune/bin/pip install --no-cache-dir "/source[nvrtc]" "nvidia-cuda-nvrtc==13.0.*"

FROM python:3.12-slim-bookworm
RUN useradd --uid 10001 --create-home loomtune
COPY --from=build /opt/loomtune /opt/loomtune
ENV PATH=/opt/loomtune/bin:$PATH
USER 10001
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=30s \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/healthz', timeout=5)"]
ENTRYPOINT ["loomtune"]
CMD ["serve", "--host", "0.0.0.0", "--no-worker"]
