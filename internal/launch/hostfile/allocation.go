package hostfile

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strconv"

	"github.com/tutti/tutti/internal/job/slurm"
)

// Allocation returns the hosts that Slurm, PBS, LSF or SGE has given to the job that this process is in, if any.
func Allocation(ctx context.Context) ([]Host, error) {
	if os.Getenv("SLURM_JOB_NODELIST") != "" {
		return slurmAllocation(ctx)
	}
	for _, name := range []string{"PBS_NODEFILE", "LSB_DJOB_HOSTFILE", "PE_HOSTFILE"} {
		if path := os.Getenv(name); path != "" {
			hosts, err := Read(path)
			return hosts, blame(name, err)
		}
	}
	for _, name := range []string{"LSB_MCPU_HOSTS", "LSB_HOSTS"} {
		if list := os.Getenv(name); list != "" {
			hosts, err := ParseList(list)
			return hosts, blame(name, err)
		}
	}
	return nil, nil
}

func blame(variable string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w; or name the hosts with --hosts", variable, err)
}

// slurmAllocation has a slot for each task, in all parts of a heterogeneous job.
func slurmAllocation(ctx context.Context) ([]Host, error) {
	var parts []string
	for os.Getenv("SLURM_JOB_NODELIST_HET_GROUP_"+strconv.Itoa(len(parts))) != "" {
		parts = append(parts, "_HET_GROUP_"+strconv.Itoa(len(parts)))
	}
	if parts == nil {
		parts = []string{""}
	}
	var hosts list
	for _, part := range parts {
		list, tasks := "SLURM_JOB_NODELIST"+part, "SLURM_TASKS_PER_NODE"+part
		nodes, err := slurm.Nodes(os.Getenv(list))
		if err != nil {
			return nil, blame(list, err)
		}
		counts, err := slurm.Counts(cmp.Or(os.Getenv(tasks), fmt.Sprintf("1(x%d)", len(nodes))), len(nodes))
		if err != nil {
			return nil, blame(tasks, err)
		}
		names, err := slurm.Addresses(ctx, nodes)
		if err != nil {
			names = nodes // ssh's config may know them, and ssh says so if it does not
		}
		for i, name := range names {
			if nodes[i] == os.Getenv("SLURMD_NODENAME") {
				name, _ = os.Hostname()
			}
			if err := hosts.add(fmt.Sprintf("%s slots=%d", cmp.Or(name, "localhost"), counts[i])); err != nil {
				return nil, blame(list, err)
			}
		}
	}
	return hosts.result()
}
