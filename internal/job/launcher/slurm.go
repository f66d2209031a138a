package launcher

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// firstSpecialStep starts the ids that Slurm gives to the batch script, salloc's shell and the like.
const firstSpecialStep = 0xfffffff0

// maxCandidates is on how many nodes each rank looks for a rank 0 that may be on any.
const maxCandidates = 16

// isSlurmStep is true in the tasks that srun has started. A batch script has SLURM_PROCID too.
func isSlurmStep(env environment) bool {
	_, text := first(env, "SLURM_STEP_ID", "SLURM_STEPID")
	step, err := strconv.ParseUint(text, 10, 32)
	return err == nil && step < firstSpecialStep
}

func describeSlurm(env environment, p *Placement) error {
	_, job := first(env, "SLURM_JOB_ID", "SLURM_JOBID")
	_, step := first(env, "SLURM_STEP_ID", "SLURM_STEPID")
	p.JobID = strings.Join([]string{"srun", job, step, env("SLURM_RESTART_COUNT")}, " ")
	if name, list := first(env, "SLURM_STEP_NODELIST", "SLURM_NODELIST"); list != "" {
		most := 1 // a step's first task runs on its first node, unless the user has placed each task
		if strings.HasPrefix(env("SLURM_DISTRIBUTION"), "arbitrary") {
			most = maxCandidates
		}
		hosts, err := firstNodes(list, most)
		if err != nil {
			return fmt.Errorf("%s=%.80q: %w", name, list, err)
		}
		for _, host := range hosts {
			p.addHost(host)
		}
	}
	p.addHost(env("MASTER_ADDR"))
	p.OneHost = env("SLURM_STEP_NUM_NODES") == "1" && env("SLURM_STEP_TASKS_PER_NODE") == strconv.Itoa(p.Size)
	return nil
}

// firstNodes returns the first n hosts of a list such as "rack[1-2]-n[007-012,20],login".
func firstNodes(list string, n int) (hosts []string, err error) {
	// Compiled here, so that a program that is not under Slurm does not pay for them.
	const item = `(?:[\w.-]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+`
	if !regexp.MustCompile(`^` + item + `(?:,` + item + `)*$`).MatchString(list) {
		return nil, errors.New("this is not a list of nodes such as gpu[01-04,7],login")
	}
	for _, pattern := range regexp.MustCompile(item).FindAllString(list, n) {
		hosts = expand(hosts, n, pattern)
	}
	return hosts, nil
}

// expand appends the hosts that one item of such a list stands for, until there are n.
func expand(hosts []string, n int, pattern string) []string {
	before, rest, ranged := strings.Cut(pattern, "[")
	if len(hosts) == n {
		return hosts
	} else if !ranged {
		return append(hosts, pattern)
	}
	ranges, after, _ := strings.Cut(rest, "]")
	for span := range strings.SplitSeq(ranges, ",") {
		low, high, _ := strings.Cut(span, "-")
		first, _ := strconv.ParseUint(low, 10, 63)
		last, _ := strconv.ParseUint(high, 10, 63)
		for i := first; i <= max(first, last) && len(hosts) < n; i++ {
			hosts = expand(hosts, n, fmt.Sprintf("%s%0*d%s", before, len(low), i, after))
		}
	}
	return hosts
}
