# Build from the repository root: docker build -f deploy/Dockerfile -t mrhmm-geo:0.2.0 .
FROM python:3.11-slim-bookworm

# rasterio's wheel links to the system's expat.
RUN apt-get update && apt-get install --yes --no-install-recommends libexpat1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --gid 0 --create-home mrhmm \
    && install -d -o mrhmm /var/cache/numba /data

COPY . /src
RUN pip install --no-cache-dir --constraint /src/deploy/constraints.txt /src

USER 10001
ENV NUMBA_CACHE_DIR=/var/cache/numba OPENBLAS_NUM_THREADS=1

# Running the demo compiles the kernels. Numba reads only a writable cache, so group 0 gets write
# permission for containers that run under another user id.
RUN mrhmm-geo demo -o /tmp/demo && rm -rf /tmp/demo /tmp/dask-* && chmod -R g+rwX /var/cache/numba

WORKDIR /data
CMD ["mrhmm-geo", "--help"]
