# The checks. Each part of `make test` is a target of its own.

.PHONY: test tools lint generated cross test-go test-race test-arm64

test: tools lint generated cross test-arm64 test-race test-go test-modules test-python

tools:
	@scripts/install

# $(call with,PROGRAM,COMMAND) runs COMMAND. Where PROGRAM is missing it leaves a notice, or fails in CI.
with = if command -v $(1) >/dev/null; then $(2); else echo "NOTICE: skipped $@, which needs $(1)"; test -z "$$CI"; fi

SOURCES = find . \( -name .git -o -path ./build \) -prune -o -type f
SHELL_SCRIPTS = $(shell $(SOURCES) -exec awk '/^.!.*[\/ ](ba)?sh$$/ { print FILENAME } { nextfile }' {} +)

lint:
	@files=$$($(SOURCES) -name '*.go' -exec gofmt -l {} +) && test -z "$$files" || { echo "run gofmt on: $$files"; exit 1; }
	go vet ./...
	go tool staticcheck ./...
	$(call with,shellcheck,shellcheck $(SHELL_SCRIPTS) cmd/tutti/completion/tutti.bash)
	PATH="$$PATH:$$(scripts/install --find checkers)/bin"; $(call with,actionlint,actionlint .github/workflows/*.yml)

generated:
	scripts/check-generated

cross: export CGO_ENABLED = 0
cross:
	GOOS=linux GOARCH=amd64 $(GO_BUILD) ./...
	GOOS=linux GOARCH=arm64 $(GO_BUILD) ./...
	GOOS=darwin GOARCH=arm64 $(GO_BUILD) ./...
	GOOS=linux GOARCH=amd64 $(GO_BUILD) -tags tutti_static ./...
	GOOS=linux GOARCH=arm64 $(GO_BUILD) -tags tutti_static ./...

# Tests start programs and tools that go test's cache knows nothing of, hence -count=1.
test-go:
	go test -count=1 -timeout 20m ./...

test-race:
	$(call with,gcc,CGO_ENABLED=1 go test -count=1 -race -short ./...)

test-arm64:
	$(call with,qemu-aarch64,CGO_ENABLED=0 GOARCH=arm64 go test -trimpath -count=1 -short -exec qemu-aarch64 ./internal/elem ./internal/reduce)

# The modules of their own, which ./... does not reach: the kernels' generator and the GoMLX example.
.PHONY: test-modules
test-modules: export CGO_ENABLED = 0
test-modules:
	staticcheck=$$(go tool -n staticcheck) && for module in internal/reduce/gen examples/gomlx; do \
		(cd $$module && go vet ./... && "$$staticcheck" ./...) || exit 1; \
	done
	go test -C examples/gomlx -count=1 ./...

# Checks the Python and C++ code, and tests the package as the wheel installs it, with the oldest and the newest PyTorch.
.PHONY: test-python python-site
test-python:
	@if scripts/install --find torch-oldest >/dev/null && command -v $(CXX) >/dev/null; then $(MAKE) python-site && scripts/test-python; \
	else echo "NOTICE: skipped $@, which needs $(CXX) and the tool sets of PyTorch"; test -z "$$CI"; fi

python-site: TORCH = $(firstword $(ALL_TORCH)) $(lastword $(ALL_TORCH))
python-site: wheel
	rm -rf build/python
	"$$(scripts/install torch-newest)/bin/python" -m pip install --quiet --no-index --no-deps --root-user-action ignore \
		--target build/python build/tutti-*.whl

# Fills build/gpu-tests for a machine that has a GPU and no Go. There, run ./gpu-tests, ./gpu-figures.py and ./remotegpu.
.PHONY: gpu-tests
gpu-tests: export CGO_ENABLED = 0
gpu-tests:
	go build -ldflags='-s -w' -o build/gpu-tests/ ./cmd/tutti ./examples/gpuring ./internal/bench/remotegpu
	go test -ldflags='-s -w' -c -o build/gpu-tests/ ./cuda ./internal/reduce ./internal/remotegpu
	cp scripts/gpu-* build/gpu-tests/
