# From the top of the checkout:
#   docker build -f deploy/Dockerfile --target server -t stillframe-server .
#   docker build -f deploy/Dockerfile --target job -t stillframe-job .
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS runtime
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        ibverbs-providers libjansson4 librdmacm1 libssl3 liburing2 libzstd1 \
    && rm -rf /var/lib/apt/lists/*

FROM runtime AS python
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libcurl4 libdeflate0 python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

FROM python AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        clang cmake g++ gcc libibverbs-dev libjansson-dev librdmacm-dev libssl-dev liburing-dev \
        libcurl4-openssl-dev libdeflate-dev libexpat1-dev libxxhash-dev libzstd-dev ninja-build pkg-config \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY CMakeLists.txt README.md pyproject.toml ./
COPY cmake cmake
COPY include include
COPY python python
COPY src src
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels . \
    && pip install --no-cache-dir --target /unpacked /wheels/*.whl

# A base for training images. PyTorch's wheels bring CUDA, and the container runtime the driver.
FROM python AS job
ARG PACKAGES="numpy torch==2.11.0 torchdata==0.11.0"
RUN pip install --no-cache-dir ${PACKAGES}
COPY --from=build /wheels /wheels
RUN pip install --no-cache-dir /wheels/*.whl botocore
WORKDIR /app
COPY examples/*.py examples/
ENTRYPOINT ["stillframe", "run", "--"]

FROM runtime AS server
COPY --from=build /unpacked/stillframe/stillframe /unpacked/stillframe/libstillframe-rdma.so /opt/stillframe/
ENV PATH=/opt/stillframe:$PATH
EXPOSE 7411
ENTRYPOINT ["stillframe"]
