# Triton 2.70 with DALI 2.1.1. A new tag also needs its DALI version in .ci/run.
FROM nvcr.io/nvidia/tritonserver:26.06-py3

# The environment sees the image's own packages. No DALI or TensorRT wheel is added: the native backends load only
# pipelines and plans that their own versions made. The Python backend follows the first python3 on PATH.
RUN python3 -m venv --system-site-packages --without-pip /opt/unspool \
    && echo /opt/tritonserver/backends/dali/wheel/dali > /opt/unspool/lib/python3.12/site-packages/dali.pth
ENV PATH=/opt/unspool/bin:$PATH

COPY pyproject.toml README.md LICENSE /src/
COPY client /src/client
COPY export /src/export
COPY model_repository /src/model_repository
COPY unspool /src/unspool
# The image's Python backend is pinned to NumPy 1.
RUN python3 -m pip install --no-cache-dir "/src[runtime]" "numpy<2" cupy-cuda13x pynvvideocodec \
    && useradd --uid 10001 --create-home unspool \
    && install -d -o unspool /var/cache/unspool

USER 10001
# `video` exposes the NVDEC library.
ENV UNSPOOL_CACHE=/var/cache/unspool \
    NUMBA_CACHE_DIR=/var/cache/unspool/numba \
    CUPY_CACHE_DIR=/var/cache/unspool/cupy \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=10s --start-period=15m \
    CMD ["python3", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/v2/health/ready')"]

# The first start builds the pipeline and the engine on the GPU that will run them. NVIDIA's entry point sets up CUDA's
# forward compatibility. The address is the container's own: the ports that you publish decide who can reach it.
ENTRYPOINT ["/opt/nvidia/nvidia_entrypoint.sh", "unspool", "serve", \
    "--tritonserver=/opt/tritonserver/bin/tritonserver", "--device=gpu", "--host=0.0.0.0"]
