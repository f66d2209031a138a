package launcher

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/testenv"
)

// These tests run one binary, testdata/sum, under the real launchers on two hosts.

// What the ranks print, as rank/size, host and local rank.
var (
	twoOnEach  = []string{"0/4 on host0 as 0", "1/4 on host0 as 1", "2/4 on host1 as 0", "3/4 on host1 as 1"}
	twoOnHost0 = []string{"0/2 on host0 as 0", "1/2 on host0 as 1"}
	host1First = []string{"0/2 on host1 as 0", "1/2 on host0 as 0"}
)

// onHosts runs test in a cluster, once with a home that the hosts share and once without. $SUM is the binary.
func onHosts(t *testing.T, need func(*testing.T), test func(t *testing.T, shared bool)) {
	if testing.Short() {
		t.Skip("launchers are not for a short run")
	}
	t.Parallel()
	for name, shared := range map[string]bool{"shared home": true, "separate homes": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			need(t)
			if (testenv.Cluster{Hosts: 2, SeparateHomes: !shared}).Enter(t) {
				os.Setenv("SUM", testenv.Build(t, "internal/job/launcher/testdata/sum"))
				test(t, shared)
			}
		})
	}
}

func run(t *testing.T, script string) (string, error) {
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, "bash", "-ec", script)
	cmd.Dir, cmd.WaitDelay = "/run", time.Second
	out, err := cmd.CombinedOutput()
	return string(out), err
}

// mpirunCrashed is what bash says when Open MPI's own launcher faults, as it rarely does after its ranks have ended.
var mpirunCrashed = regexp.MustCompile(`Segmentation fault +(\(core dumped\) +)?\S*/mpirun `)

// expect runs script, and requires that exactly these ranks report success.
func expect(t *testing.T, script string, ranks ...[]string) {
	t.Helper()
	out, err := run(t, script)
	if err != nil && mpirunCrashed.MatchString(out) {
		t.Logf("trying once more, since mpirun crashed:\n%s", out)
		out, err = run(t, script)
	}
	var got []string
	for _, match := range regexp.MustCompile(`ok: (\d+/\d+ on \w+ as \d+)`).FindAllStringSubmatch(out, -1) {
		got = append(got, match[1])
	}
	want := slices.Sorted(slices.Values(slices.Concat(ranks...)))
	if slices.Sort(got); err != nil || !slices.Equal(got, want) {
		t.Errorf("%s: %v\n%s\nwant %q", script, err, out, want)
	}
}

func expectFailure(t *testing.T, script, want string) {
	t.Helper()
	if out, err := run(t, script); err == nil || !strings.Contains(out, want) {
		t.Errorf("%s: %v\n%s\nwant a failure with %q", script, err, out, want)
	}
}

// together returns a script that runs two commands at once.
func together(a, b string) string { return fmt.Sprintf("%s & %s; wait $!", a, b) }

func needConda(name string) func(*testing.T) { return func(t *testing.T) { testenv.Conda(t, name) } }

// expectNames requires that missing ranks are named. launch starts two ranks on each host, with their number in
// the variable rank.
func expectNames(t *testing.T, launch, rank string) {
	t.Helper()
	late := fmt.Sprintf(`%s sh -c 'while [ $%s = 2 -a ! -e /run/named ]; do sleep 0.05; done; exec %s'`, launch, rank, os.Getenv("SUM"))
	watch := fmt.Sprintf(`until (($(%s status | grep -c 'waits for rank 2$') == 2)); do sleep 0.05; done; touch /run/named`, testenv.Build(t, "cmd/tutti"))
	expect(t, "rm -f /run/named; "+together(late, watch), twoOnEach)
	absent := fmt.Sprintf(`%s sh -c '[ $%s = 3 ] || exec sleep 600; PATIENCE=300ms %s >/run/said; kill -9 $$' || ! cat /run/said`, launch, rank, os.Getenv("SUM"))
	expectFailure(t, absent, "rank 3 gave up waiting for rank 0 to give its address to mpi")
}

func TestOpenMPI(t *testing.T) {
	onHosts(t, needConda("openmpi"), func(t *testing.T, shared bool) {
		prefix := testenv.Conda(t, "openmpi")
		mpirun := prefix + "/bin/mpirun --allow-run-as-root --bind-to none --prefix " + prefix
		both := mpirun + " -H host0:2,host1:2 $SUM "
		expect(t, together(both+"1", both+"2"), twoOnEach, twoOnEach)
		if shared {
			expect(t, mpirun+` -H host0:2,host1:2 sh -c "$SUM && $SUM"`, twoOnEach, twoOnEach)
			expect(t, testenv.Build(t, "cmd/tutti")+" run -n 2 -- "+mpirun+" -H host0:2 $SUM", twoOnHost0, twoOnHost0)
		} else {
			expectNames(t, mpirun+" -H host0:2,host1:2", "OMPI_COMM_WORLD_RANK")
		}
	})
}

func TestOpenMPIWithItsOwnPMIx(t *testing.T) {
	onHosts(t, needConda("openmpi4"), func(t *testing.T, shared bool) {
		prefix := testenv.Conda(t, "openmpi4")
		mpirun := prefix + "/bin/mpirun --allow-run-as-root --bind-to none --prefix " + prefix + " -H host0:2,host1:2"
		late := map[bool]string{true: "0", false: "2"}[shared] // the job's first rank, or a host's
		expect(t, mpirun+` sh -c '[ $OMPI_COMM_WORLD_RANK != `+late+` ] || sleep 0.5; exec '$SUM`, twoOnEach)
	})
}

func TestMPICH(t *testing.T) {
	onHosts(t, needConda("mpich"), func(t *testing.T, shared bool) {
		mpiexec := testenv.Conda(t, "mpich") + "/bin/mpiexec"
		both := mpiexec + " -hosts host0:2,host1:2 -n 4 $SUM "
		expect(t, together(both+"1", both+"2"), twoOnEach, twoOnEach)
		if shared {
			expect(t, mpiexec+" -hosts host1,host0 -n 2 $SUM", host1First)
			expect(t, mpiexec+` -n 2 sh -c "$SUM && $SUM"`, twoOnHost0, twoOnHost0)
			expectFailure(t, mpiexec+" -pmi-port -n 2 $SUM", "PMI_ID is set")

			// A program that has MPI loaded keeps the launcher's channel to itself.
			withMPI := " env LD_PRELOAD=" + testenv.Conda(t, "mpich") + "/lib/libmpi.so $SUM"
			expect(t, mpiexec+" -n 2"+withMPI, twoOnHost0)
			expectFailure(t, mpiexec+" -hosts host0,host1 -n 2"+withMPI, "uses MPI itself")
		} else {
			expectNames(t, mpiexec+" -hosts host0:2,host1:2 -n 4", "PMI_RANK")
		}
	})
}

const startSlurm = `
mkdir -p /run/slurm/{state,${NODES}0,${NODES}1}
cat >$SLURM_CONF <<-END
	ClusterName=test
	SlurmctldHost=host0
	AuthType=auth/none
	CredType=cred/none
	ProctrackType=proctrack/linuxproc
	SelectType=select/cons_tres
	SelectTypeParameters=CR_CPU
	SlurmdParameters=config_overrides
	StateSaveLocation=/run/slurm/state
	SlurmdSpoolDir=/run/slurm/%n
	SlurmdPidFile=/run/slurm/%n.pid
	NodeName=$NODES[0-1] NodeHostname=host[0-1] NodeAddr=10.88.0.[1-2] CPUs=8
	PartitionName=all Nodes=ALL Default=YES
END
echo CgroupPlugin=cgroup/v1 >/run/slurm/cgroup.conf
slurmctld -L /run/slurm/controller.log
for host in host0 host1; do on $host slurmd -f $SLURM_CONF -L /run/slurm/$host.log; done
until (($(sinfo -hN -t idle | wc -l) == 2)); do sleep 0.05; done
`

func TestSlurm(t *testing.T) {
	need := func(t *testing.T) { testenv.Program(t, "slurmctld"); testenv.Program(t, "slurmd") }
	onHosts(t, need, func(t *testing.T, shared bool) {
		os.Setenv("SLURM_CONF", "/run/slurm/slurm.conf")
		const srun = "srun -N2 --ntasks-per-node=2 "
		if !shared {
			expect(t, "NODES=unlisted"+startSlurm) // names that only Slurm knows
			expectFailure(t, srun+"--kill-on-bad-exit $SUM", "if the hosts share no home folder, set TUTTI_TOKEN")
			expectFailure(t, srun+"env PATH= $SUM", "node unlisted0 does not resolve")
			os.Setenv("TUTTI_TOKEN", "secret")
		} else {
			expect(t, "NODES=host"+startSlurm)
		}
		expect(t, together(srun+"$SUM 1", srun+"$SUM 2"), twoOnEach, twoOnEach)
		run := testenv.Build(t, "cmd/tutti") + " run "
		expect(t, "salloc -N2 --ntasks-per-node=2 "+run+"$SUM", twoOnEach)
		if !shared {
			expect(t, "salloc -N2 -n2 srun -N1 -n1 -w unlisted1 $SUM : -N1 -n1 -w unlisted0 $SUM", host1First)
			expect(t, "salloc -N2 "+run+"-n 4 $SUM", twoOnEach)
			const terminal = `script -qec "srun -N1 -n2 -w unlisted0 --pty %s" /dev/null`
			expect(t, `echo "$SUM; exit" | `+fmt.Sprintf(terminal, "bash --norc"), []string{"0/1 on host0 as 0"})
			expect(t, fmt.Sprintf(terminal, "$SUM"), twoOnHost0[:1]) // the other task prints to nowhere
			return
		}
		expect(t, srun+"-m cyclic --mpi=pmi2 $SUM", []string{"0/4 on host0 as 0", "1/4 on host1 as 0", "2/4 on host0 as 1", "3/4 on host1 as 1"})
		expect(t, "srun -n2 -m arbitrary -w host1,host0 $SUM", host1First)
		alone := []string{"0/1 on host0 as 0"}
		expect(t, "salloc -N2 -n4 $SUM", alone)

		// In one batch job: a plain program, a step on the second node, and two launchers within the job.
		script := fmt.Sprintf("$SUM; srun -N1 -n1 -w host1 $SUM; %s/bin/mpiexec -n 4 $SUM; "+
			"srun -N2 -n2 --ntasks-per-node=1 %s -n 2 -- $SUM", testenv.Conda(t, "mpich"), run)
		batch := "sbatch -N2 --ntasks-per-node=2 -o /run/out --wrap '" + script + "; touch /run/done'"
		expect(t, batch+"; until [[ -e /run/done ]]; do sleep 0.05; done; cat /run/out", alone, []string{"0/1 on host1 as 0"}, twoOnEach, twoOnHost0, []string{"0/2 on host1 as 0", "1/2 on host1 as 1"})
	})
}

func TestTorchrun(t *testing.T) {
	onHosts(t, needConda("pytorch"), func(t *testing.T, shared bool) {
		torchrun := testenv.Conda(t, "pytorch") + "/bin/torchrun --no-python --nnodes 2 --nproc-per-node 2 "
		if shared {
			static := torchrun + "--master-addr host0 --node-rank "
			expect(t, together("on host0 "+static+"0 $SUM", "on host1 "+static+"1 $SUM"), twoOnEach)
			return
		}
		elastic := "env TUTTI_TOKEN=secret " + torchrun + "--rdzv-backend c10d --rdzv-endpoint host0 $SUM"
		expect(t, together("on host0 "+elastic, "on host1 "+elastic), twoOnEach)
	})
}

// TestKubeflow gives each host the variables that Kubeflow's operators give a pod.
func TestKubeflow(t *testing.T) {
	onHosts(t, func(*testing.T) {}, func(t *testing.T, shared bool) {
		pod := "env PET_NNODES=2 PET_NPROC_PER_NODE=auto PET_MASTER_ADDR=host1 PET_MASTER_PORT=29500 "
		if !shared {
			expectFailure(t, "on host1 "+pod+"HOME= PET_NODE_RANK=0 $SUM", "set TUTTI_TOKEN")
			pod += "HOME= TUTTI_TOKEN=secret "
		}
		expect(t, together("on host1 "+pod+"PET_NODE_RANK=0 $SUM", "on host0 "+pod+"PET_NODE_RANK=1 $SUM"), host1First)
	})
}
