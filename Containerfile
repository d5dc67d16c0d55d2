# BASE needs glibc, libstdc++ and /usr/bin/python3. BUILDER is a Debian with pip, the same minor
# version of Python, and a glibc no newer than BASE's.
ARG BASE=gcr.io/distroless/python3-debian13
ARG BUILDER=docker.io/library/python:3.13-slim-trixie

# A stage of its own, so that other edits to pyproject.toml leave the next one cached.
FROM $BUILDER AS requirements
COPY pyproject.toml /
RUN python3 -c 'import tomllib; print(*tomllib.load(open("/pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' >/requirements.txt

FROM $BUILDER AS dependencies
COPY constraints.txt /
COPY --from=requirements /requirements.txt /
RUN python3 -m pip install --quiet --no-compile --only-binary :all: --target /out/opt/gpulet \
      --constraint /constraints.txt --requirement /requirements.txt \
 && rm -r /out/opt/gpulet/bin
# chroot runs the host's modprobe, and the simulator's programs are sh scripts.
RUN mkdir -p /out/usr/bin /out/var/lib/dpkg/status.d \
 && cp /usr/sbin/chroot /out/usr/bin/chroot \
 && cp /usr/bin/dash /out/usr/bin/sh \
 && for package in coreutils dash; do \
      sed -n "/^Package: $package\$/,/^\$/p" /var/lib/dpkg/status >/out/var/lib/dpkg/status.d/$package; \
    done

FROM $BUILDER AS application
COPY pyproject.toml README.md /source/
COPY src /source/src
RUN python3 -m pip install --quiet --no-compile --no-deps --target /out/opt/gpulet /source \
 && mkdir -p /out/usr/bin \
 && sed '1s|.*|#!/usr/bin/python3|' /out/opt/gpulet/bin/gpulet >/out/usr/bin/gpulet \
 && chmod 755 /out/usr/bin/gpulet \
 && rm -r /out/opt/gpulet/bin \
 && python3 -m compileall -q --invalidation-mode unchecked-hash -s /out -p / /out/opt/gpulet

# The pod's root is read-only, so whatever is not compiled here is compiled at every start.
FROM $BASE
LABEL org.opencontainers.image.title=gpulet org.opencontainers.image.licenses=Apache-2.0
ENV PYTHONPATH=/opt/gpulet
ENTRYPOINT ["/usr/bin/gpulet"]
CMD ["agent"]
COPY --from=dependencies /out /
RUN ["/usr/bin/python3", "-c", "import compileall as c, py_compile as p, sysconfig as s; [c.compile_dir(d, quiet=1, force=True, invalidation_mode=p.PycInvalidationMode.UNCHECKED_HASH) for d in (s.get_path('stdlib'), '/opt/gpulet')]"]
# This fails if BASE and BUILDER do not match.
RUN ["/usr/bin/chroot", "/", "/bin/sh", "-c", "python3 -c 'import grpc, msgspec'"]
COPY --from=application /out /
