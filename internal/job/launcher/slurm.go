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
		host, err := firstNode(list)
		if err != nil {
			return fmt.Errorf("%s=%.80q: %w", name, list, err)
		}
		p.addHost(host)
	}
	p.addHost(env("MASTER_ADDR"))
	p.OneHost = env("SLURM_STEP_NUM_NODES") == "1" && env("SLURM_STEP_TASKS_PER_NODE") == strconv.Itoa(p.Size)
	return nil
}

// firstNode returns the first host of a list such as "rack[1-2]-n[007-012,20],login", where a step's
// first task runs.
func firstNode(list string) (string, error) {
	// Compiled here, so that a program that is not under Slurm does not pay for them.
	ranges := regexp.MustCompile(`\[(\d+)(-\d+)?(,\d+(-\d+)?)*\]`)
	plain := regexp.MustCompile(`^[\w.-]+(,[\w.-]+)*$`)
	list = ranges.ReplaceAllString(list, "${1}")
	if !plain.MatchString(list) {
		return "", errors.New("this is not a list of nodes such as gpu[01-04,7],login")
	}
	host, _, _ := strings.Cut(list, ",")
	return host, nil
}
