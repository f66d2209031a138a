package job

import (
	"fmt"
	"net/netip"
	"os/exec"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/job/address"
	"github.com/tutti/tutti/internal/testenv"
)

// onHosts runs test inside a cluster of n hosts, after the script that sets its network up.
func onHosts(t *testing.T, n int, script string, test func()) {
	t.Helper()
	if testing.Short() {
		t.Skip("test hosts are not for a short run")
	}
	t.Parallel()
	testenv.Program(t, "nft")
	if (testenv.Cluster{Hosts: n}).Enter(t) {
		shell(t, script)
		test()
	}
}

func shell(t *testing.T, script string) string {
	t.Helper()
	out, err := exec.CommandContext(testContext(t), "bash", "-ec", script).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return string(out)
}

// filter returns a script that applies one rule to what arrives at a host.
func filter(host int, rule string) string {
	return fmt.Sprintf("ip netns exec host%d nft 'add table inet t; add chain inet t in { type filter hook input priority 0; }; add rule inet t in %s'\n", host, rule)
}

const meetAtHost0 = "TUTTI_ADDR=host0:29400"

func TestACutLinkExcludesOneEnd(t *testing.T) {
	onHosts(t, 3, "", func() {
		ranks := startJob(t, []int{0, 1, 2}, meetAtHost0, "TUTTI_TIMEOUT=4s", "TUTTI_TLS=1")
		shell(t, "ip -n host1 route add blackhole 10.88.0.3 & ip -n host2 route add blackhole 10.88.0.2; wait")
		victim := ranks[0].next(t)
		requireParts(t, victim, "gave no sign of life for 4s")
		var outcomes []string
		for rank, p := range ranks {
			if rank > 0 {
				p.expect(t, victim)
			}
			p.do("agree 1")
		}
		for _, p := range ranks {
			outcomes = append(outcomes, p.next(t))
		}
		if all := strings.Join(outcomes, "\n"); strings.Count(all, outcomes[0]) != 2 || strings.Count(all, "excluded") != 1 {
			t.Errorf("after %q, the ranks got\n%s", victim, all)
		}
	})
}

func TestOneSideOfAPartitionGoesOn(t *testing.T) {
	onHosts(t, 2, "", func() {
		ranks := startJob(t, []int{0, 1, 1, 0}, meetAtHost0, "TUTTI_TIMEOUT=3s")
		shell(t, "ip -n switch link set port1 nomaster")
		for _, p := range ranks {
			p.do("agree 1")
		}
		for rank, want := range []string{"[0 3] <nil>", "no quorum: 2 of the 4", "no quorum: 2 of the 4", "[0 3] <nil>"} {
			requireParts(t, ranks[rank].skipTo(t, "agreed:"), want)
		}
	})
}

func TestACutOfDataAloneIsFound(t *testing.T) {
	onHosts(t, 2, filter(1, "meta length gt 1000 drop"), func() { // as a switch with a smaller MTU does
		sum := "env WORLD_SIZE=2 TUTTI_TOKEN=secret TUTTI_TIMEOUT=4s " + meetAtHost0 + " " + testenv.Build(t, "internal/job/launcher/testdata/sum")
		out := shell(t, "RANK=0 on host0 "+sum+" & RANK=1 on host1 "+sum+" || wait")
		if strings.Count(out, "has acknowledged no data from rank 0 for 4s") != 2 {
			t.Errorf("the ranks printed\n%s", out)
		}
	})
}

func TestABlockedPairIsNamed(t *testing.T) {
	firewall := filter(2, "ip saddr 10.88.0.2 tcp dport 40000 drop") + filter(1, "ip saddr 10.88.0.3 tcp dport 40000 drop") +
		filter(2, "ip saddr 10.88.0.2 tcp dport 41000 reject") + filter(1, "ip saddr 10.88.0.3 tcp dport 41000 reject")
	onHosts(t, 3, firewall, func() {
		for port, why := range map[int]string{40000: "timed out", 41000: "connection refused"} {
			ranks := startRanks(t, []int{0, 1, 2}, fmt.Sprint("TUTTI_ADDR=host0:", port+1), "TUTTI_TIMEOUT=3s", fmt.Sprint("TUTTI_PORTS=", port))
			defer func() {
				for _, p := range ranks {
					p.expectLine(t, "failed:", "(host host1", "(host host2", "cannot be reached from rank", fmt.Sprintf(":%d (%s)", port, why))
				}
			}()
		}
	})
}

func TestAHostThatCannotBeDialled(t *testing.T) {
	onHosts(t, 3, filter(1, "iifname eth0 ct state new drop")+filter(2, "ip saddr 10.88.0.1 ct state new reject"), func() {
		ranks := startJob(t, []int{0, 1, 1, 0, 0, 2}, meetAtHost0, "TUTTI_TLS=1")
		for _, pair := range [][2]int{{0, 1}, {4, 1}, {5, 2}, {0, 5}, {1, 4}} { // ranks 4 and 1 are no neighbours
			ranks[pair[0]].do(fmt.Sprint("dial ", pair[1]))
			ranks[pair[0]].expectLine(t, "dialled 10.88.0.")
		}
		ranks[1].do("exit")
		ranks[0].expect(t, "1 exited")

		// The table of a large job comes by way of rank 1.
		sum := "env WORLD_SIZE=34 TUTTI_TOKEN=secret TUTTI_ADDR=host0:29401 " + testenv.Build(t, "internal/job/launcher/testdata/sum")
		if out := shell(t, "for r in {0..33}; do RANK=$r on host$((r == 1)) "+sum+" & done; wait"); strings.Count(out, "ok: ") != 34 {
			t.Errorf("the ranks printed\n%s", out)
		}
	})
}

func TestResetsLoseNoMessageAndNoRank(t *testing.T) {
	onHosts(t, 2, "", func() {
		ranks := startJob(t, []int{0, 1}, meetAtHost0)
		for round := range 4 {
			shell(t, filter(round%2, "tcp dport != 22 reject with tcp reset"))
			for range 2 * keptBroadcasts {
				ranks[0].do("broadcast")
				ranks[1].do("broadcast")
			}
			shell(t, fmt.Sprintf("sleep 0.%d; ip netns exec host%d nft flush ruleset", 1+round*2, round%2))
			for range 2 * keptBroadcasts {
				ranks[0].expect(t, "1 says hello")
				ranks[1].expect(t, "0 says hello")
			}
		}
		ranks[0].do("agree 1")
		ranks[1].do("agree 1")
		ranks[1].expect(t, "agreed: [0 1] <nil>")
	})
}

// hardNetwork gives each host a container bridge with one address on all, an interface that leads nowhere,
// and a second network. Each calls itself by a name that is loopback, and host0 differently.
const hardNetwork = `
ip -n switch link add second up type bridge
for k in 0 1 2; do
	ip -n switch link add other$k master second up type veth peer name eth1 netns host$k
	ip -n host$k -batch - <<-END
		link set eth1 up
		address add 10.99.0.$((k + 1))/24 dev eth1
		link add docker0 up type bridge
		address add 172.17.0.1/16 dev docker0
		link add dead0 up type veth peer name dead1
		link set dead1 up
		address add 192.168.7.$((k + 1))/24 dev dead0
	END
	printf '127.0.1.1 host%s name%s\n' $k $k >/run/hosts$k
	((k == 0)) || echo "10.88.0.1 name$k-of-host0" >>/run/hosts$k
	on host$k mount --bind /run/hosts$k /etc/hosts
done
`

func TestAddressesJustWork(t *testing.T) {
	onHosts(t, 3, hardNetwork, func() {
		join := func(env ...string) []*process {
			var ranks []*process
			for rank, name := range []string{"name0", "name1-of-host0", "name2-of-host0", "host0"} {
				ranks = append(ranks, startRank(t, rank%3, rank, 4, append([]string{"TUTTI_ADDR=" + name + ":29400"}, env...)...))
			}
			for _, p := range ranks {
				p.expect(t, "joined")
			}
			return ranks
		}
		dials := func(ranks []*process, from, to int, want string) {
			t.Helper()
			ranks[from].do(fmt.Sprint("dial ", to))
			ranks[from].expectLine(t, "dialled "+want)
		}
		ranks := join("TUTTI_IFACE=eth1", "TUTTI_PORTS=40000-40009")
		dials(ranks, 1, 2, "10.99.0.3:4000")
		dials(ranks, 2, 3, "10.99.0.1:4000")
		dials(ranks, 0, 3, "@tutti/")
		if listening := shell(t, "on host1 ss -Hltn 'sport != 22'"); strings.Count(listening, "\n") != 1 || !strings.Contains(listening, "10.99.0.2:4000") {
			t.Errorf("host1 listens at\n%s", listening)
		}
		dials(join("TUTTI_IFACE=10.99.0.0/16"), 0, 1, "10.99.0.2:")
		dials(join(), 1, 3, "10.")

		shell(t, filter(2, "ip saddr 10.88.0.2 drop")) // the best address now fails for one pair
		dials(join(), 1, 2, "10.99.0.3:")
	})
}

func TestIPv6OnlyAndANameThatComesLate(t *testing.T) {
	onHosts(t, 2, `for k in 0 1; do
		ip -n host$k -4 address flush dev eth0
		ip -n host$k address add fd00::$((k + 1))/64 dev eth0 nodad
	done`, func() {
		ranks := startJob(t, []int{0, 1}, "TUTTI_ADDR=[fd00::1]:29400")
		ranks[0].do("dial 1")
		ranks[0].expectLine(t, "dialled [fd00::2]:")

		early := startJoin(testContext(t), t, "pod-0.job:29400", 1, 2)
		early.waitsFor(t, "rank 0 at pod-0.job:29400 (the name does not resolve")
		shell(t, "echo 'fd00::2 pod-0.job' >>/etc/hosts")
		startRank(t, 1, 0, 2, "TUTTI_ADDR=pod-0.job:29400").expect(t, "joined")
		requireJoined(t, early)
	})
}

func TestOneHostByItsPublicName(t *testing.T) {
	onHosts(t, 2, "", func() {
		startJob(t, []int{1, 1}, "TUTTI_ADDR=host1:29400", "TUTTI_TRANSPORT=tcp")
		if listening := shell(t, "on host1 ss -Hltn 'sport != 22'"); strings.Count(listening, "\n") != 2 || strings.Count(listening, "127.0.0.1:") != 2 {
			t.Errorf("a job on one host listens at\n%s", listening)
		}
		for _, p := range startRanks(t, []int{0, 1}, meetAtHost0, "TUTTI_TRANSPORT=shm") {
			p.expectLine(t, "failed: TUTTI_TRANSPORT allows only shm", "host1")
		}
	})
}

func TestRankZeroOnTwoHosts(t *testing.T) {
	onHosts(t, 2, "", func() {
		first := startJoin(testContext(t), t, "host0:29400", 0, 2)
		first.waitsFor(t, "rank 1")
		startRank(t, 1, 0, 2, meetAtHost0).expectLine(t, "failed: two processes are rank 0", "on host0", "on host1")
		requireMismatch(t, first, "two processes are rank 0")
	})
}

func TestADerivedPortThatIsTakenIsPassedOver(t *testing.T) {
	onHosts(t, 2, "", func() {
		var all address.Ports
		for _, port := range append(all.Derive("master 29500 ", derivedPorts)[:derivedPorts-1], 29500) {
			squatter, err := address.Listen(netip.Addr{}, port)
			if err != nil {
				t.Fatal(err)
			}
			defer squatter.Close()
		}
		// Rank 0's launcher calls its own host localhost.
		first := startRank(t, 0, 0, 2, "MASTER_ADDR=localhost", "MASTER_PORT=29500", "LOCAL_WORLD_SIZE=1")
		shell(t, fmt.Sprintf("until ss -Hltn | grep -q :%d; do sleep 0.01; done", all.Derive("master 29500 ", derivedPorts)[derivedPorts-1]))
		startRank(t, 1, 1, 2, "MASTER_ADDR=host0", "MASTER_PORT=29500").expect(t, "joined")
		first.expect(t, "joined")
	})
}
