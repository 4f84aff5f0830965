# Any image with Python 3.11 or newer and its venv module.
ARG BASE_IMAGE=python:3.11-slim-bookworm
FROM ${BASE_IMAGE}

# On a GPU, Triton compiles a C stub for its kernels at run time: docker-compose.gpu.yml adds a compiler here.
ARG APT_PACKAGES=""
RUN if [ -n "$APT_PACKAGES" ]; then \
        apt-get update && apt-get install -y --no-install-recommends $APT_PACKAGES && rm -rf /var/lib/apt/lists/*; \
    fi

# The dependencies have a layer of their own, so that a change to the source rebuilds in seconds.
ARG PIP_EXTRA_INDEX_URL
ENV PATH=/opt/epd/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY pyproject.toml constraints.txt /src/
RUN python3 -m venv /opt/epd && cd /src \
    && python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        > requirements.txt \
    && pip install -c constraints.txt -r requirements.txt

RUN useradd --uid 10001 --create-home epd && install -d -o epd /cache /run/epd

COPY . /src
RUN pip install --no-deps /src

# Models and compiled kernels both go to /cache.
ENV HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton
USER 10001
WORKDIR /home/epd
EXPOSE 8000
ENTRYPOINT ["epd"]
CMD ["serve", "--host=0.0.0.0"]
