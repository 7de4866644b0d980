# `intarsia serve` on a CPU. See docs/serving.md.
FROM python:3.11-slim-bookworm

# PyPI's torch brings gigabytes of CUDA.
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu torch==2.13.0
RUN --mount=target=/source \
    cp -r /source /tmp/intarsia && \
    pip install --no-cache-dir --constraint /tmp/intarsia/constraints.txt /tmp/intarsia && \
    rm -r /tmp/intarsia

RUN useradd --uid 1000 --create-home --home-dir /data intarsia
USER 1000
ENV HOME=/data
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=15m CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
# It refuses to start without INTARSIA_API_KEYS.
ENTRYPOINT ["intarsia", "serve", "--host", "0.0.0.0"]
