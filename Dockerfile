# One image serves as broker, agent and machine.
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${BASE_IMAGE} AS system
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates mosquitto python3 python3-packaging python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home banditfleet \
    && python3 -m venv /opt/venv

# The dependencies as one sorted list, so that all projects share the slow layer that installs them.
# A container needs no more than a Raspberry Pi does, which leaves out Numba, SciPy and pandas.
FROM system AS dependencies
COPY pyproject.toml /
RUN /usr/bin/python3 -c "import tomllib; from packaging.requirements import Requirement; \
project = tomllib.load(open('/pyproject.toml', 'rb')); \
needs = map(Requirement, project['build-system']['requires'] + project['project']['dependencies']); \
needs = [n for n in needs if not n.marker or n.marker.evaluate({'platform_machine': 'armv7l'})]; \
print(*sorted(map(str, needs)), sep='\n')" > /requirements.txt

FROM system
COPY --from=dependencies /requirements.txt /tmp/
RUN pip install --requirement /tmp/requirements.txt
COPY --chown=banditfleet . /project
RUN pip install --no-deps --no-build-isolation /project
USER 10001:10001
