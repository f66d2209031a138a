# make          the command, as build/tutti; needs only Go
# make lib      the C libraries, beside it
# make wheel    the Python package, for this machine
# make dist     archives and wheels for other machines, in build/dist
# make test     install what the tests need, and run every check
# make compare  time tutti against its rivals

.PHONY: all
.NOTPARALLEL:

BUILD ?= build
VERSION := $(shell sed -n 's/^Version: //p' bindings/c/tutti.pc)
COMMIT := $(shell test -e .git && git describe --always --dirty --exclude='*' 2>/dev/null)

# Without paths in the output, a build is the same in any checkout, and so are the entries of Go's cache.
GO_BUILD = go build -trimpath -buildvcs=false
GO_LDFLAGS ?=

all:
	CGO_ENABLED=0 $(GO_BUILD) -ldflags='$(GO_LDFLAGS) -X main.version=$(VERSION)$(COMMIT:%=+%)' -o $(BUILD)/tutti ./cmd/tutti

include make/lib.mk make/test.mk make/compare.mk
