# A Debian-based image with Python 3.11 or newer and its venv module.
ARG BASE_IMAGE=python:3.11-slim-bookworm
FROM ${BASE_IMAGE}

# On a GPU, Triton compiles a C stub at run time, and NCCL loads the RDMA libraries.
ARG APT_PACKAGES="gcc libc6-dev libibverbs1 ibverbs-providers librdmacm1"
RUN if [ -n "$APT_PACKAGES" ] && ! dpkg --status $APT_PACKAGES > /dev/null 2>&1; then \
        apt-get update && apt-get install -y --no-install-recommends $APT_PACKAGES && rm -rf /var/lib/apt/lists/*; \
    fi

# The dependencies have a layer of their own, so that a change to the source rebuilds in seconds.
ARG PIP_EXTRA_INDEX_URL
# In place of the pinned torch, which has run only on CPUs. 2.11.0 is the one that has run on GPUs.
ARG TORCH_VERSION=""
ENV PATH=/opt/epd/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY pyproject.toml constraints.txt /pins/
RUN python3 -m venv /opt/epd && cd /pins \
    && if [ -n "$TORCH_VERSION" ]; then \
        sed -i -E "s/^torch==.*/torch==$TORCH_VERSION/; /^(torchvision|setuptools)==/d" constraints.txt; \
    fi \
    && python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        > requirements.txt \
    && pip install -c constraints.txt -r requirements.txt

RUN useradd --uid 10001 --create-home epd && install -d -o epd /cache /run/epd

# Optional parts from pyproject.toml, such as gpu-jpeg,router.
ARG EXTRAS=""
COPY . /src
RUN pip install -c /pins/constraints.txt "/src${EXTRAS:+[$EXTRAS]}"

# Models and compiled kernels both go to /cache.
ENV HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton
USER 10001
WORKDIR /home/epd
EXPOSE 8000
ENTRYPOINT ["epd"]
CMD ["serve", "--host=0.0.0.0"]
