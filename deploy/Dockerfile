# From the repository's root: docker build --file deploy/Dockerfile --tag attestream:0.1.0 .
FROM python:3.11-slim AS build
WORKDIR /src
COPY pyproject.toml requirements.lock README.md ./
COPY client client
COPY contracts contracts
COPY projections projections
COPY services services
RUN python -m venv /opt/attestream \
    && /opt/attestream/bin/pip install --no-cache-dir --constraint requirements.lock .

FROM python:3.11-slim
# An empty volume takes the owner of the folder that it covers.
RUN groupadd --gid 10001 attestream \
    && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /var/lib/attestream attestream \
    && install -d -o attestream -g attestream -m 0700 /var/lib/attestream \
        /etc/attestream/servers /etc/attestream/services /etc/attestream/admin /etc/attestream/tenants
COPY --from=build /opt/attestream /opt/attestream
ENV PATH=/opt/attestream/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    ATTESTREAM_HOME=/var/lib/attestream
USER 10001:10001
WORKDIR /var/lib/attestream
EXPOSE 4317 8420 8421
ENTRYPOINT ["attestream"]
CMD ["--help"]
