# The four standard images. Build one with --target, push it, and give its digest to
# E2bBackend::ensure_standard_template.
#
#   target         for    holds
#   sandbox        E2B    Python 3.12, Node.js 20, bash, git, jq, the account `user` and /workspace
#   desktop        E2B    the same, with XFCE, Xvfb, x11vnc and websockify
#   cube           Cube   sandbox, with envd
#   desktop-cube   Cube   desktop, with envd
#
# E2B adds envd when it builds a template. Cube does not, so those targets copy it from CubeSandbox's
# own base image: pass that image's full name as CUBE_BASE.
ARG PYTHON_BASE=python:3.12-slim-bookworm
ARG NODE_BASE=node:20-bookworm-slim
ARG CUBE_BASE=cubesandbox-base:2026.16

FROM ${NODE_BASE} AS node

FROM ${PYTHON_BASE} AS sandbox
COPY --from=node /usr/local /opt/node
RUN ln -s /opt/node/bin/node /opt/node/bin/npm /opt/node/bin/npx /usr/local/bin/ \
    && apt-get update \
    && apt-get install --yes --no-install-recommends bash ca-certificates curl git jq procps unzip xz-utils \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --user-group --create-home --shell /bin/bash user \
    && install -d -o user -g user /workspace /cache
WORKDIR /workspace

FROM sandbox AS desktop
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        dbus-x11 fonts-dejavu-core websockify x11vnc xdotool xfce4 xfce4-terminal xvfb \
    && rm -rf /var/lib/apt/lists/*

# A builder without BuildKit runs every stage before its target, so Cube's come last.
FROM ${CUBE_BASE} AS envd

# Only envd's port is exposed. Cube maps an exposed port on the node, where no token guards it.
FROM desktop AS desktop-cube
COPY --from=envd /usr/bin/envd /usr/bin/
COPY --from=envd /usr/local/bin/cube-entrypoint.sh /usr/local/bin/
EXPOSE 49983
ENTRYPOINT ["/usr/local/bin/cube-entrypoint.sh"]

FROM sandbox AS cube
COPY --from=envd /usr/bin/envd /usr/bin/
COPY --from=envd /usr/local/bin/cube-entrypoint.sh /usr/local/bin/
EXPOSE 49983
ENTRYPOINT ["/usr/local/bin/cube-entrypoint.sh"]
