# An image with the tutti command alone. It runs as any user, with a read-only root and no home.
FROM golang:1.26-bookworm AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -o /tutti ./cmd/tutti

# tutti loads the RDMA and CUDA libraries when it needs them, which takes glibc. The container runtime brings CUDA's.
FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /tutti /usr/local/bin/tutti
USER 65532:65532
ENTRYPOINT ["tutti"]
