# The coordinator, with PostgreSQL's driver and without torch. It serves TLS by itself.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
RUN python3 -m venv /opt/fedfit
COPY . /src
RUN /opt/fedfit/bin/pip install --no-cache-dir "/src[postgres]"

FROM ${BASE}
RUN useradd --uid 10001 --no-create-home fedfit && install -d -o fedfit -m 0700 /data
COPY --from=build /opt/fedfit /opt/fedfit
# Without FEDFIT_ADMIN_TOKEN, it makes a token and keeps it in /data/fedfit/admin-token.
ENV PATH=/opt/fedfit/bin:$PATH \
    FEDFIT_DB=/data/fedfit.db FEDFIT_HOST=0.0.0.0 FEDFIT_PORT=8470 FEDFIT_LOG_FORMAT=json \
    XDG_CONFIG_HOME=/data HF_HOME=/data/hub
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8470
HEALTHCHECK --interval=15s --timeout=10s --start-period=60s \
    CMD ["python", "-m", "fedfit_coordinator.health_check"]
ENTRYPOINT ["fedfit"]
CMD ["serve"]
