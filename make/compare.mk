# Timings against other software. docs/internals/benchmarks.md has the method.

# Times tutti against Open MPI and MPICH. ARGS narrows it: make compare ARGS='training --ops all_reduce --sizes 64K'.
.PHONY: compare
compare:
	@case " $(ARGS) " in "  " | " -"* | *" torch "* | *" recovery "* | *" kv "*) $(MAKE) -s python-site >&2 ;; esac
	@case " $(ARGS) " in "  " | " -"* | *" callers "*) $(MAKE) -s lib >&2 ;; esac
	@CGO_ENABLED=0 go build -o build/compare ./internal/bench/compare
	@openmpi=$$(scripts/install openmpi) && mpich=$$(scripts/install mpich) && pytorch=$$(scripts/install torch-newest) && \
		torchft=$$(scripts/install torchft) && \
		PYTHONPATH=$$PWD/build/python build/compare run --tutti "$(abspath $(BUILD))" \
		--openmpi "$$openmpi" --mpich "$$mpich" --pytorch "$$pytorch" --torchft "$$torchft" $(ARGS)

# Times start-up against mpirun, and an all-reduce on 1 Gbit/s links against one TCP stream and Open MPI.
.PHONY: compare-launch
compare-launch:
	@scripts/compare-launch

# Times an all-reduce against iperf3 on links with a long delay. ARGS gives the hosts and the runs.
.PHONY: compare-long-link
compare-long-link: all
	@scripts/install debian
	@go build -o build/delay ./internal/bench/delay
	@scripts/long-link build/tutti build/delay $(ARGS)

# Times tutti against ib_write_bw, on software RoCE in an emulated machine.
.PHONY: compare-rdma
compare-rdma: all
	@scripts/install debian
	@scripts/rdma-machine scripts/rdma-bandwidth build/tutti rxe0 rxe1 1
