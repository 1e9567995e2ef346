# Triton 2.70 with DALI 2.1.1 and TensorRT 11. A new tag also needs its DALI version in .ci/run, and its TensorRT's
# bindings in docker/constraints.txt.
FROM nvcr.io/nvidia/tritonserver:26.06-py3

# The environment sees the image's own packages. No DALI or TensorRT library is added: the native backends load
# only pipelines and engine files that their own versions made.
# The Python backend follows the first python3 on PATH.
RUN python3 -m venv --system-site-packages --without-pip /opt/unspool \
    && echo /opt/tritonserver/backends/dali/wheel/dali > /opt/unspool/lib/python3.12/site-packages/dali.pth
ENV PATH=/opt/unspool/bin:$PATH

COPY pyproject.toml README.md LICENSE /src/
COPY docker/constraints.txt /src/
COPY client /src/client
COPY export /src/export
COPY model_repository /src/model_repository
COPY unspool /src/unspool
# The image has TensorRT's libraries but not its Python bindings, which the encoder needs. NVIDIA's `tensorrt` package
# would bring a second copy of the libraries, so one line gives the bindings that name instead.
RUN python3 -m pip install --no-cache-dir --constraint /src/constraints.txt \
        "/src[runtime]" cupy-cuda13x pynvvideocodec tensorrt-cu13-bindings \
    && echo "from tensorrt_bindings import *; from tensorrt_bindings import __version__" \
        > /opt/unspool/lib/python3.12/site-packages/tensorrt.py \
    && mkdir /models \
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

# The first start builds the pipeline and the engines on the GPU that will run them. NVIDIA's entry point sets up CUDA's
# forward compatibility. The address is the container's own: the ports that you publish decide who can reach it.
ENTRYPOINT ["/opt/nvidia/nvidia_entrypoint.sh", "unspool", "serve", \
    "--tritonserver=/opt/tritonserver/bin/tritonserver", "--device=gpu", "--host=0.0.0.0", \
    "--extra-models=/models"]
