package launcher

import (
	"fmt"
	"io"
	"strings"
	"testing"
)

// parse makes an environment of NAME=VALUE words, of which the last counts.
func parse(words string) environment {
	variables := map[string]string{}
	for _, word := range strings.Fields(words) {
		name, value, _ := strings.Cut(word, "=")
		variables[name] = value
	}
	return func(name string) string { return variables[name] }
}

const (
	batch    = "SLURM_JOB_ID=9 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_NODELIST=n[1-4] "
	step     = batch + "SLURM_STEP_ID=2 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=n[3-4] "
	openMPI  = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 "
	torchrun = "RANK=5 WORLD_SIZE=6 LOCAL_RANK=2 MASTER_ADDR=m MASTER_PORT=1 TORCHELASTIC_RUN_ID=none "
	kubeflow = "PET_NNODES=2 PET_NODE_RANK=1 PET_NPROC_PER_NODE=3 PET_MASTER_ADDR=pod "
)

func TestDetect(t *testing.T) {
	for _, c := range []struct{ name, env, parent, want string }{
		{"nothing", "", "", "0 of 1"},
		{"by hand", "RANK=1 WORLD_SIZE=2", "", "RANK 1 of 2 []"},
		{"a batch script", batch, "", "0 of 1"},
		{"salloc's shell", batch + "SLURM_STEP_ID=4294967290", "", "0 of 1"},
		{"a step", step, "", "srun 1 of 2 [n3 n4]"},
		{"srun --mpi=pmi2", step + "PMI_FD=5 PMI_RANK=1 PMI_SIZE=2 PMI_JOBID=9.2", "", "srun 1 of 2 [n3 n4]"},
		{"typed into srun --pty", step + "SLURM_PTY_PORT=1", step, "0 of 1"},
		{"a step that is typed into srun --pty", step + "SLURM_PTY_PORT=1", step + "SLURM_STEP_ID=0", "srun 1 of 2"},
		{"mpirun in a step", step + openMPI, step, "mpirun 3 of 4"},
		{"mpiexec in a step", step + "PMI_RANK=1 PMI_SIZE=4 MPI_LOCALNRANKS=1", step, "mpiexec 1 of 4"},
		{"torchrun in a step", step + torchrun, step, "torchrun 5 of 6 [m]"},
		{"no ancestor to ask", step + openMPI + torchrun, "", "torchrun 5 of 6 [m]"},
		{"mpirun in torchrun", torchrun + openMPI, torchrun, "mpirun 3 of 4"},
		{"a script that copies the rank", step + "RANK=1 WORLD_SIZE=2", step, "srun 1 of 2 [n3 n4]"},
		{"Kubeflow", kubeflow, "", "Kubeflow 1 of 2 [pod]"},
		{"Kubeflow's RANK for a pod", kubeflow + "RANK=1 WORLD_SIZE=6", "", "Kubeflow 1 of 2 [pod]"},
		{"torchrun in Kubeflow", kubeflow + torchrun, kubeflow, "torchrun 5 of 6 [m]"},
		{"Kubeflow with an index", "PET_NNODES=2:2 JOB_COMPLETION_INDEX=1 PET_RDZV_ENDPOINT=[fd00::1]:1", "", "Kubeflow 1 of 2 [fd00::1]"},
		{"an Indexed Job", "JOB_COMPLETION_INDEX=2 WORLD_SIZE=3", "", "an Indexed Job 2 of 3"},

		{"a rank alone", "RANK=0", "", "RANK is set, but WORLD_SIZE is not"},
		{"a rank alone in a batch script", batch + "RANK=0", "", "RANK is set, but WORLD_SIZE is not"},
		{"an index alone", "JOB_COMPLETION_INDEX=0", "", "JOB_COMPLETION_INDEX is set, but WORLD_SIZE is not"},
		{"a node rank alone", "PET_NODE_RANK=0", "", "PET_NNODES is not"},
		{"mpiexec -pmi-port", "PMI_PORT=a:1 PMI_ID=0", "", "PMI_ID is set, by a launcher that does not say"},
		{"an unknown PMIx launcher", "PMIX_RANK=1", "", "PMIX_RANK is set"},
		{"MPI that runs alone", "PMIX_RANK=0", "", "0 of 1"},
		{"a size alone", "WORLD_SIZE=2", "", "RANK is not"},
		{"a rank too high", "RANK=2 WORLD_SIZE=2", "", "RANK=2 does not fit WORLD_SIZE=2"},
		{"no number", "RANK=-1 WORLD_SIZE=2", "", `RANK="-1": write a whole number`},
		{"an elastic size", "PET_NNODES=1:4 PET_NODE_RANK=0", "", `PET_NNODES="1:4"`},
		{"a bad node list", step + "SLURM_STEP_NODELIST=n[1-", "", `SLURM_STEP_NODELIST="n[1-"`},
	} {
		p, err := detect(parse(c.env), func() []ancestor { return []ancestor{{parse(c.parent), true}} })
		got := fmt.Sprintf("%s %d of %d %v", p.Launcher, p.Rank, p.Size, append(p.Nodes, p.Hosts...))
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s: got %q, want %q", c.name, got, c.want)
		}
	}
}

func TestTheAddressOfAnOuterJobIsLeftAlone(t *testing.T) {
	const run = "RANK=0 WORLD_SIZE=2 TUTTI_ADDR=a:1 TUTTI_RESTART=0 TORCHELASTIC_RUN_ID=" + RunIDPrefix + " "
	for _, c := range []struct {
		outer, inner string
		want         bool
	}{{"", run, false}, {step, run, false}, {torchrun, run, false}, {run, torchrun, true}, {run, openMPI, true}, {"TUTTI_ADDR=a:1 ", openMPI, false}} {
		p, err := detect(parse(c.outer+c.inner), func() []ancestor { return []ancestor{{env: parse(c.outer)}} })
		if err != nil || p.OuterAddr != c.want {
			t.Errorf("with %q inside %q, OuterAddr is %v (%v)", c.inner, c.outer, p.OuterAddr, err)
		}
	}
}

func TestJobsHaveTheirOwnIDs(t *testing.T) {
	seen := map[string]string{}
	for _, env := range []string{
		step, step + "SLURM_STEP_ID=3", step + "SLURM_JOB_ID=10", torchrun, torchrun + "MASTER_PORT=2", torchrun + "TORCHELASTIC_RUN_ID=x",
		openMPI + "PMIX_NAMESPACE=a", openMPI + "PMIX_NAMESPACE=b",
	} {
		p, err := detect(parse(env), nil)
		if other, ok := seen[p.JobID]; ok || err != nil {
			t.Errorf("%q and %q both have the id %q (%v)", env, other, p.JobID, err)
		}
		seen[p.JobID] = env
	}
}

func FuzzDetect(f *testing.F) {
	f.Add(step + "SLURM_STEP_NODELIST=rack[1-2]-n[007,20],login")
	f.Add(step + openMPI + torchrun + kubeflow)
	f.Fuzz(func(t *testing.T, env string) {
		p, err := detect(parse(env), func() []ancestor { return nil })
		if err == nil && (p.Rank < 0 || p.Rank >= p.Size) {
			t.Errorf("%q is rank %d of %d", env, p.Rank, p.Size)
		}
	})
}

// What a launcher answers to rank 0: at first, and while that uses the store.
const (
	greeted = "cmd=response_to_init rc=0\ncmd=my_kvsname kvsname=k\n"
	stored  = "cmd=put_result rc=0\ncmd=barrier_out\ncmd=get_result rc=0 value=v\ncmd=finalize_ack\n"
)

func converse(answers string, names bool) (string, error) {
	return newPMI(struct {
		io.Reader
		io.Writer
	}{strings.NewReader(answers), io.Discard}).broadcast(0, names, "the-secret")
}

func TestPMIWithoutANameService(t *testing.T) {
	for _, trial := range []string{"", "cmd=publish_result rc=-1\n", "cmd=publish_result\ncmd=lookup_result rc=1\ncmd=unpublish_result rc=1\n"} {
		if value, err := converse(greeted+trial+stored, trial != ""); value != "v" || err != nil {
			t.Errorf("after %q the value is %q (%v)", trial, value, err)
		}
	}
}

func FuzzPMI(f *testing.F) {
	f.Add(greeted + "cmd=publish_result rc=-1\n" + stored)
	f.Add(greeted + "cmd=publish_result\ncmd=lookup_result port=trial\ncmd=unpublish_result\ncmd=publish_result\ncmd=lookup_result port=v\ncmd=finalize_ack\n")
	f.Add("cmd=response_to_init rc=-1\n")
	f.Add(strings.Repeat("x", 2*maxPMILine))
	f.Fuzz(func(t *testing.T, answers string) {
		value, err := converse(answers, true)
		if err == nil && (value == "" || len(value) > maxPMILine || !strings.Contains(answers, value)) {
			t.Errorf("%q gave the value %q", answers, value)
		}
		if err != nil && strings.Contains(err.Error(), "the-secret") && !strings.Contains(answers, "the-secret") {
			t.Errorf("the secret is in %q", err)
		}
	})
}
