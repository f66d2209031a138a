package launcher

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/tutti/tutti/internal/job/slurm"
)

// firstSpecialStep starts the ids that Slurm gives to the batch script, salloc's shell and the like.
const firstSpecialStep = 0xfffffff0

// isSlurmStep is true in the tasks that srun has started. A batch script has SLURM_PROCID too.
func isSlurmStep(env environment) bool {
	_, text := first(env, "SLURM_STEP_ID", "SLURM_STEPID")
	step, err := strconv.ParseUint(text, 10, 32)
	return err == nil && step < firstSpecialStep
}

// isTyped reports whether this process was started at the prompt of srun --pty. The step's other tasks are shells too,
// which had nothing to read and have gone.
func isTyped(env environment, line func() []ancestor) bool {
	return env("SLURM_PTY_PORT") != "" && slices.ContainsFunc(line(), func(a ancestor) bool {
		return a.prompts && a.env("SLURM_JOB_ID") == env("SLURM_JOB_ID") && a.env("SLURM_STEP_ID") == env("SLURM_STEP_ID")
	})
}

func describeSlurm(env environment, p *Placement) (err error) {
	_, job := first(env, "SLURM_JOB_ID", "SLURM_JOBID")
	_, step := first(env, "SLURM_STEP_ID", "SLURM_STEPID")
	p.JobID = strings.Join([]string{"srun", job, step, env("SLURM_RESTART_COUNT")}, " ")
	if name, list := first(env, "SLURM_STEP_NODELIST", "SLURM_NODELIST"); list != "" {
		if p.Nodes, err = slurm.Nodes(list); err != nil {
			return fmt.Errorf("%s=%.80q: %w", name, list, err)
		}
	}
	p.addHost(env("MASTER_ADDR"))
	p.OneHost = env("SLURM_STEP_NUM_NODES") == "1" && env("SLURM_STEP_TASKS_PER_NODE") == strconv.Itoa(p.Size)
	return nil
}
