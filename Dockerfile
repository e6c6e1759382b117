# One image serves as broker, agent and machine.
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${BASE_IMAGE} AS system
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates mosquitto openssl python3 python3-packaging python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home banditfleet \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

# The dependencies as one sorted list, so that all projects share the slow layer that installs them.
FROM system AS dependencies
COPY pyproject.toml /
RUN /usr/bin/python3 -c "import tomllib; from packaging.requirements import Requirement; \
project = tomllib.load(open('/pyproject.toml', 'rb')); \
needs = project['build-system']['requires'] + project['project']['dependencies']; \
print(*sorted(str(Requirement(need)) for need in needs), sep='\n')" > /requirements.txt

FROM system
COPY --from=dependencies /requirements.txt /tmp/
RUN pip install --requirement /tmp/requirements.txt
COPY --chown=banditfleet . /project
RUN pip install --no-deps --no-build-isolation /project
USER 10001:10001
WORKDIR /home/banditfleet
CMD ["banditfleet", "--help"]
