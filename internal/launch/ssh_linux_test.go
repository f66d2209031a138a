package launch_test

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

// enter moves the test onto the first of three hosts that share no home.
func enter(t *testing.T) bool {
	t.Helper()
	if testing.Short() {
		t.Skip("test hosts take too long for -short")
	}
	if !testenv.Inside() {
		t.Parallel()
	}
	return testenv.Cluster{Hosts: 3, SeparateHomes: true}.Enter(t)
}

// on runs a shell script on a host, and returns its output.
func on(t *testing.T, host int, text string) string {
	t.Helper()
	cmd := testenv.On(t, host, "sh", "-ec", text)
	cmd.Dir = "/"
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("on host%d, %s: %v\n%s", host, text, err, out)
	}
	return strings.TrimSpace(string(out))
}

func sumProgram(t *testing.T) string { return testenv.Build(t, "internal/launch/testdata/sum") }

// sums returns what the ranks of sumProgram print under tutti run.
func sums(ranks int, args ...string) (lines []string) {
	for r := range ranks {
		lines = append(lines, fmt.Sprintf("[%d] rank %[1]d of %d: [%d] %q", r, ranks, ranks*(ranks+1)/2, args))
	}
	return lines
}

func TestOverSSH(t *testing.T) {
	if !enter(t) {
		return
	}
	// The user's config names a host, wants a terminal, and is meant for a tunnel or a command of its own; the login script chatters.
	write(t, "/etc/ssh/ssh_config", "Host alias\n HostName host2\n RequestTTY force\n RemoteCommand false\n SessionType none\n"+
		" StdinNull yes\n ForkAfterAuthentication yes\nHost *\n"+
		on(t, 0, "cat /etc/ssh/ssh_config")+"\n", 0o644)
	on(t, 1, `echo 'printf "welcome\nno line end"' >~/.bashrc`)

	t.Run("all-reduce", func(t *testing.T) {
		tutti(t, "--hosts host0,root@host1:2,alias", sumProgram(t)).exits(0).prints(sums(4)...)
		r := tutti(t, "--hostfile hosts", sumProgram(t))
		write(t, filepath.Join(r.Dir, "hosts"), "\ufeff# two nodes\r\nalias\tSLOTS=2\r\nhost1\r\n", 0o644)
		r.exits(0).prints(sums(3)...)
	})
	t.Run("arguments", func(t *testing.T) { checkArguments(t, "--hosts host1") })
	t.Run("environment", func(t *testing.T) {
		r := script(t, "-n 3 --hosts host1,host2 -x CHOSEN", `echo $(hostname) $LOCAL_RANK/$LOCAL_WORLD_SIZE $MASTER_ADDR $(pwd) "$CHOSEN" $TUTTI_LOG $OTHER`)
		rest := " 10.88.0.2 " + r.Dir + ` it's  $x info`
		r.with(`CHOSEN=it's  $x`, "TUTTI_LOG=info", "OTHER=1").exits(0).
			prints("[0] host1 0/2"+rest, "[1] host1 1/2"+rest, "[2] host2 0/1"+rest)
	})
	t.Run("ranks follow the file of an allocation", func(t *testing.T) {
		r := script(t, "", `echo $(hostname) $LOCAL_RANK/$LOCAL_WORLD_SIZE`)
		write(t, filepath.Join(r.Dir, "nodes"), "host1\nhost0\nhost1\n", 0o644)
		r.with("PBS_NODEFILE=nodes").exits(0).prints("[0] host1 0/2", "[1] host0 0/1", "[2] host1 1/2")
	})
	t.Run("the one node of salloc is not the login node", func(t *testing.T) {
		tutti(t, "-n 2", "hostname").with("SLURM_JOB_NODELIST=host1").exits(0).prints("[0] host1", "[1] host1")
	})
	t.Run("virtual environment", func(t *testing.T) {
		r := tutti(t, "--hosts host0,host1", "hostname")
		write(t, filepath.Join(r.Dir, "bin/hostname"), "#!/bin/sh\necho $VIRTUAL_ENV\n", 0o755)
		r.with("PATH="+r.Dir+"/bin:"+os.Getenv("PATH"), "VIRTUAL_ENV=venv").exits(0).prints("[0] venv", "[1] venv")
		on(t, 1, "mount -t tmpfs none "+r.Dir+"/bin")
		tutti(t, "--hosts host0,host1", "hostname").with("PATH="+r.Dir+"/bin:"+os.Getenv("PATH")).
			exits(0, "hostname is "+r.Dir+"/bin/hostname on host0, but /")
	})
	t.Run("input", func(t *testing.T) {
		data := make([]byte, 3<<20)
		_, _ = rand.NewChaCha8([32]byte{}).Read(data)
		r := tutti(t, "--hosts host1", "sha256sum")
		r.Stdin = bytes.NewReader(data)
		r.exits(0).prints(fmt.Sprintf("%x  -", sha256.Sum256(data)))
	})
	t.Run("debug", func(t *testing.T) { checkDebug(t, "--hosts host0,host1") })
	t.Run("failure", func(t *testing.T) {
		script(t, "--hosts host1,host2", `[ $RANK = 0 ] && exec sleep 600; echo broken >&2; exit 7`).
			exits(7, "tutti: rank 1 (host host2, pid ", "    broken")
	})
	t.Run("killed rank", func(t *testing.T) {
		r := script(t, "--hosts host1:2,host2", "echo $$ >pid$RANK; exec "+sumProgram(t)+" forever").start()
		r.read(3)
		on(t, 2, "kill -9 $(cat "+r.Dir+"/pid2)")
		r.exits(137, "tutti: rank 2 (host host2, pid ")
	})
	t.Run("signals to the launcher's group", func(t *testing.T) {
		for _, sig := range []syscall.Signal{syscall.SIGHUP, syscall.SIGUSR1} {
			if signal.Ignored(sig) { // under nohup, which the launcher honours
				continue
			}
			r := script(t, "--hosts host1 --grace 1m", saver(sig)).start()
			r.read(1)
			must(t, syscall.Kill(-r.Process.Pid, sig))
			r.exits(0).prints("saved")
		}
	})
	t.Run("token", func(t *testing.T) {
		r := script(t, "--hosts host1 --unmarked", `echo $TUTTI_TOKEN; exec sleep 600`).start()
		if pids := processesWith("cmdline", r.read(1)[0]); len(pids) > 0 {
			t.Errorf("the token is in the command line of %v", pids)
		}
	})
}

func TestNoRankStartsUnlessAllHostsCan(t *testing.T) {
	if !enter(t) {
		return
	}
	refused := func(r *run, status int, complaints ...string) {
		t.Helper()
		r.exits(status, complaints...).prints()
	}
	refused(tutti(t, "--hosts host0,nowhere", "echo", "started"), 1, "cannot start on nowhere: ssh: Could not resolve hostname")

	r := tutti(t, "--hosts nodes", "echo", "started")
	write(t, filepath.Join(r.Dir, "nodes"), "host1\n", 0o644)
	refused(r, 1, "write --hostfile nodes")

	on(t, 2, "echo 'sleep 600' >~/.bashrc")
	refused(tutti(t, "--hosts host0,host2", "echo", "started").with("TUTTI_TIMEOUT=2s"), 1, "cannot start on host2: its login has not finished")

	r = tutti(t, "--hosts host0,host1", "./job")
	write(t, filepath.Join(r.Dir, "job"), "#!/bin/sh\necho started\n", 0o755)
	on(t, 1, "mount -t tmpfs none "+r.Dir)
	refused(r, 127, `cannot start on host1: cannot find the program "./job"; --copy`)

	r = tutti(t, "--hosts host0,host1", "echo", "started")
	on(t, 1, "mount -t tmpfs none "+r.Dir)
	r.Dir += "/only-here"
	must(t, os.Mkdir(r.Dir, 0o777))
	refused(r, 1, "cannot start on host1: cannot enter "+r.Dir, "--copy")

	on(t, 0, "sed -i /^host2/d /etc/ssh/ssh_known_hosts")
	refused(tutti(t, "--hosts host0,host2", "echo", "started"), 1, "cannot start on host2: Host key verification failed")

	testenv.Program(t, "nft")
	on(t, 1, `nft 'add table ip f; add chain ip f in { type filter hook input priority 0; }; add rule ip f in tcp dport 22 drop'`)
	refused(tutti(t, "--hosts host0,host1", "echo", "started").with("TUTTI_TIMEOUT=1s"), 1, "cannot start on host1: ssh:", "timed out")
}

func TestNothingIsLeftOnHosts(t *testing.T) {
	if !enter(t) {
		return
	}
	idle := func() bool { return len(processesWith("cmdline", "\x00agent\x00")) == 0 }
	t.Run("Ctrl-C", func(t *testing.T) {
		r := script(t, "--hosts host1,host2 --grace 1m", `trap 'echo saved; exit 130' INT; setsid sleep 600 & echo $TUTTI_TOKEN; while :; do sleep 0.1; done`).start()
		token := strings.TrimPrefix(r.read(2)[0], "[0] ")
		must(t, syscall.Kill(-r.Process.Pid, syscall.SIGINT))
		if r.exits(130).prints("[0] saved", "[1] saved"); len(processesWith("environ", token)) > 0 {
			t.Error("processes are left")
		}
		eventually(t, "the agents are gone", idle)
	})
	t.Run("kill -9", func(t *testing.T) {
		r := script(t, "--hosts host1,host2", brood).start()
		gone := r.awaitBrood(2)
		must(t, r.Process.Kill())
		eventually(t, "all processes are gone", func() bool { return gone() && idle() })
		if files := on(t, 1, "ls -A ~ /dev/shm"); files != "/dev/shm:\n\n/run/home:" {
			t.Errorf("files are left: %q", files)
		}
	})
	t.Run("cut link", func(t *testing.T) {
		r := script(t, "--hosts host0,host1:2 --grace 50ms", brood).with("TUTTI_TIMEOUT=5s").start()
		gone := r.awaitBrood(3)
		must(t, exec.Command("ip", "-n", "switch", "link", "set", "port1", "nomaster").Run())
		r.exits(1, "lost host host1, with ranks 1, 2: no sign of life for 5s")
		eventually(t, "all processes are gone", func() bool { return gone() && idle() })
	})
}

func TestHostsStartInParallel(t *testing.T) {
	if !enter(t) {
		return
	}
	// Each login waits for the other to have begun.
	dir := t.TempDir()
	on(t, 1, fmt.Sprintf(`echo 'touch %s/1; until [ -e %[1]s/2 ]; do sleep 0.05; done' >~/.bashrc`, dir))
	on(t, 2, fmt.Sprintf(`echo 'touch %s/2; until [ -e %[1]s/1 ]; do sleep 0.05; done' >~/.bashrc`, dir))
	tutti(t, "--hosts host1,host2", "hostname").exits(0).prints("[0] host1", "[1] host2")
}

func TestAJumpHostIsNotOverrun(t *testing.T) {
	if !enter(t) {
		return
	}
	on(t, 1, testenv.Program(t, "sshd")+" -p 2222 -o MaxStartups=8 -o PidFile=none -h /run/cluster/host1/key </dev/null >/dev/null 2>&1")
	eventually(t, "the jump host listens", func() bool { return on(t, 1, "ss -Hlnt sport = :2222") != "" })
	write(t, "/etc/ssh/ssh_config", "Host jump\n HostName host1\n HostKeyAlias host1\n Port 2222\n"+
		"Host behind*\n HostName host2\n ProxyJump jump\nHost *\n"+on(t, 0, "cat /etc/ssh/ssh_config")+"\n", 0o644)
	var hosts, want []string
	for i := range 14 {
		hosts, want = append(hosts, fmt.Sprint("behind", i)), append(want, "host2")
	}
	tutti(t, "--unmarked --hosts "+strings.Join(hosts, ","), "hostname").exits(0).prints(want...)
}

func TestAwkwardNetworks(t *testing.T) {
	if !enter(t) {
		return
	}
	// Each host has a container bridge with the same address, which comes first, and its own name is loopback.
	for host := range 3 {
		on(t, host, fmt.Sprintf(`ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0
			ip link add lan up type bridge; ip link set eth0 master lan; ip address flush dev eth0
			ip address add 10.88.0.%d/24 dev lan; ip address add fd88::%[1]d/64 dev lan nodad
			sed "s/.* $(hostname)$/127.0.1.1 $(hostname)/" /etc/hosts >~/hosts; mount --bind ~/hosts /etc/hosts`, host+1))
	}
	write(t, "/etc/hosts", "10.88.0.2 host1\n10.88.0.3 host2\n127.0.1.1 host0\n", 0o644)
	tutti(t, "--hosts host0,host1,host2", sumProgram(t)).exits(0).prints(sums(3)...)

	t.Run("IPv6", func(t *testing.T) {
		on(t, 0, `sed -i 's/^host1,/fd88::2,&/' /etc/ssh/ssh_known_hosts`)
		r := script(t, "--hosts host0,[fd88::2]:2", `echo $MASTER_ADDR >&2; exec `+sumProgram(t))
		r.with("TUTTI_IFACE=fd88::/64").exits(0, "[0] fd88::1\n", "[2] fd88::1\n").prints(sums(3)...)
	})
	t.Run("firewall", func(t *testing.T) {
		testenv.Program(t, "nft")
		on(t, 0, `nft 'add table inet f; add chain inet f in { type filter hook input priority 0; }
			add rule inet f in iifname lan ct state new tcp dport != 40000-40003 drop'`)
		tutti(t, "--hosts host0:3,host1", sumProgram(t)).with("TUTTI_PORTS=40000-40003").exits(0).prints(sums(4)...)
		tutti(t, "--hosts host0,host1", "true").with("TUTTI_TIMEOUT=3s").
			exits(1, "cannot start on host1: it cannot reach host0: tried ", "10.88.0.1:", "timed out", "TUTTI_PORTS")
	})
}

func TestTwoJobsAndTwoShares(t *testing.T) {
	if !enter(t) {
		return
	}
	a := tutti(t, "--hosts host1,host2", sumProgram(t)).start()
	b := tutti(t, "--hosts host1:2,host2", sumProgram(t)).start()
	a.exits(0).prints(sums(2)...)
	b.exits(0).prints(sums(3)...)

	share := func(node int) *run {
		return prepare(t, "on", fmt.Sprint("host", node+1), testenv.Build(t, "cmd/tutti"), "run", "-n", "2",
			"--nodes", "2", "--node-rank", fmt.Sprint(node), "--addr", "host1:7000", sumProgram(t)).with("TUTTI_TOKEN=secret").start()
	}
	b, a = share(1), share(0)
	a.exits(0).prints(sums(4)[:2]...)
	b.exits(0).prints(sums(4)[2:]...)
}
