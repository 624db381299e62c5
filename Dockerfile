ARG BASE_IMAGE=python:3.12-slim

# A stage of its own, so that other edits to pyproject.toml keep the dependencies' layer.
FROM ${BASE_IMAGE} AS requirements
COPY pyproject.toml /
RUN python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; print(*p['dependencies'], *(d for e in ('gateway', 'otel') for d in p['optional-dependencies'][e]), sep='\n')" >requirements.txt

FROM ${BASE_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
RUN apt-get update -qq \
    && apt-get install -qq --no-install-recommends gcc libc6-dev >/dev/null \
    && pip install --quiet "setuptools>=77"
WORKDIR /source
COPY --from=requirements /requirements.txt .
COPY constraints.txt .
# The unused asyncio Kubernetes client and NumPy's tests are a quarter of this layer.
RUN pip install --quiet --prefix /dependencies --ignore-installed --no-warn-script-location \
    --requirement requirements.txt --constraint constraints.txt \
    && rm -rf /dependencies/lib/*/site-packages/kubernetes/aio \
        /dependencies/lib/*/site-packages/numpy/*/tests
COPY . .
RUN pip install --quiet --prefix /kvroute --no-deps --no-build-isolation --no-warn-script-location .

FROM ${BASE_IMAGE}
RUN useradd --uid 10001 --user-group --home-dir /tmp --no-create-home kvroute
COPY --from=build /dependencies/lib /usr/local/lib
COPY --from=build /kvroute /usr/local
# The package installs without its native part when that fails to compile. The image must not.
RUN python -c "import kvroute_common._hashing, kvroute_router.index._index"
ENV PYTHONUNBUFFERED=1
USER 10001:10001
ENTRYPOINT ["kvroute"]
CMD ["--help"]
