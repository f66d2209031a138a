// Package doctor finds out what a host offers tutti and what it lacks, and measures the links between a job's hosts.
package doctor

import (
	"fmt"
	"io"
	"net/netip"
	"os"
	"runtime"
	"strings"

	"github.com/tutti/tutti/internal/devices"
	"github.com/tutti/tutti/internal/job/address"
	"github.com/tutti/tutti/internal/machine"
	"github.com/tutti/tutti/internal/reduce"
	"github.com/tutti/tutti/internal/transport/rdma"
)

// A finding is what a check has found, and what to do if that is less than the host could offer.
type finding struct{ value, remedy string }

var checks = []struct {
	name string
	run  func() finding
}{
	{"cores", cores},
	{"vector instructions", vectors},
	{"shared memory", sharedMemory},
	{"huge pages", hugePages},
	{"addresses", addresses},
	{"RDMA", cards},
	{"GPU", gpus},
	{"open files", openFiles},
	{"locked memory", lockedMemory},
}

// Host prints what this host offers.
func Host(w io.Writer) error {
	name, _ := os.Hostname()
	_, err := fmt.Fprintf(w, "%s\n%s", name, examine())
	return err
}

// examine runs all checks, and returns a line for each, with one more for a remedy.
func examine() string {
	var report strings.Builder
	for _, check := range checks {
		found := check.run()
		fmt.Fprintf(&report, "  %-20s %s\n", check.name, found.value)
		if found.remedy != "" {
			fmt.Fprintf(&report, "  %20s %s\n", "->", found.remedy)
		}
	}
	return report.String()
}

func cores() finding {
	info := machine.Describe()
	found := finding{value: fmt.Sprintf("%d for this process, %s/%s, %d MiB of cache", len(info.CPUs), runtime.GOOS, runtime.GOARCH, info.Cache>>20)}
	if info.Cores() < float64(len(info.CPUs)) {
		found.value += fmt.Sprintf("; a quota allows the time of %.3g", info.Quota)
		found.remedy = "ranks beyond the quota take turns; raise the container's CPU limit, or start fewer"
	}
	return found
}

func vectors() finding {
	if set := reduce.InstructionSet(); set != "go" {
		return finding{value: set}
	}
	return finding{"none in use", "reductions run in plain Go; they need AVX2 or NEON, which a virtual machine's CPU model may hide"}
}

func addresses() finding {
	filter, err := address.FilterFromEnv()
	var all []netip.Addr
	if err == nil {
		all, err = address.Local(filter, netip.Addr{})
	}
	if err != nil {
		return finding{"none: " + err.Error(), "a job cannot reach other hosts; bring an interface up, or correct TUTTI_IFACE"}
	}
	return finding{value: strings.Trim(fmt.Sprint(all), "[]")}
}

func cards() finding {
	settings, err := rdma.FromEnv()
	if err != nil {
		return probed("", err)
	}
	return probed(rdma.Probe(settings))
}

func gpus() finding { return probed(devices.Probe()) }

// probed turns a probe's result into a finding. By convention, an error has its remedy after a semicolon.
func probed(description string, err error) finding {
	if err == nil {
		return finding{value: description}
	}
	lack, remedy, _ := strings.Cut(err.Error(), "; ")
	return finding{"none: " + lack, remedy}
}
