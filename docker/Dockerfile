# Build from the top of the repository: docker build -f docker/Dockerfile -t ripplewalk .
FROM python:3.14-slim AS build
COPY . /source
# Such as --build-arg EXTRAS=msk
ARG EXTRAS=
RUN python -m venv /opt/ripplewalk \
    && /opt/ripplewalk/bin/pip install --no-cache-dir "/source${EXTRAS:+[$EXTRAS]}"

FROM python:3.14-slim
RUN groupadd --gid 10001 ripplewalk \
    && useradd --uid 10001 --gid 10001 --home-dir /data --no-create-home ripplewalk \
    && install -d -o ripplewalk -g ripplewalk /data /backups
COPY --from=build /opt/ripplewalk /opt/ripplewalk
# A published port needs an address beyond loopback, where queries need RIPPLEWALK_HTTP_TOKEN.
ENV PATH=/opt/ripplewalk/bin:$PATH \
    RIPPLEWALK_HTTP_HOST=0.0.0.0
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 9464
HEALTHCHECK --interval=10s --start-period=2m \
    CMD ["python", "-c", "import os, urllib.request as u; u.urlopen('http://127.0.0.1:%s/healthz' % os.getenv('RIPPLEWALK_HTTP_PORT', 9464))"]
ENTRYPOINT ["ripplewalk"]
CMD ["run"]
