FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked && mkdir /data

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY --from=build /source/target/release/respool /usr/local/bin/respool
COPY --from=build --chown=65532:65532 /data /data
USER 65532:65532
ENV RESPOOL_LISTEN=0.0.0.0:2525 RESPOOL_REPOSITORY=/data/respool.db
VOLUME /data
EXPOSE 2525
ENTRYPOINT ["respool"]
CMD ["serve"]
