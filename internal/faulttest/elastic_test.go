package faulttest

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/testenv"
)

var changes = flag.Int("changes", 48, "how many kills, freezes, cuts, departures and joins the elastic jobs meet, at least")

const (
	founders = 5   // and the fewest members before each burst of faults
	mostHeld = 250 // descriptors and goroutines of a member, however many have come and gone
)

// The jobs differ by their seeds: all ranks on one host, on three hosts, and on three without shared memory.
func TestElasticTrainingLosesNoStep(t *testing.T) {
	if testing.Short() {
		t.Skip("takes half a minute")
	}
	testenv.Program(t, "nft")
	if !testenv.Inside() {
		t.Parallel()
	}
	if !(testenv.Cluster{Hosts: hosts}).Enter(t) {
		return
	}
	t.Setenv(memberVariable, "1")
	var jobs sync.WaitGroup
	for i := range 3 {
		jobs.Go(func() {
			seed := *firstSeed + uint64(i)
			t.Run(fmt.Sprint(seed), func(t *testing.T) {
				base := trial{T: t, seed: seed, random: rand.New(rand.NewPCG(seed, 4)), port: 10000 + i*portsEach, timeout: *timeout}
				(&churn{trial: base, lines: make(chan line), counts: map[string]int{}}).run((*changes + 2) / 3)
			})
		})
	}
	jobs.Wait()
}

// A churn is an elastic job whose members come and go.
type churn struct {
	trial
	members []*member // the processes that have not ended, the oldest first
	started int
	lines   chan line
	counts  map[string]int

	model model      // trained by this process alone
	steps []progress // the first word of each
}

type member struct {
	*exec.Cmd
	number, host int
	stderr       bytes.Buffer
	latest       *progress
	fault        string // the one that it has met
}

// A line is a member's progress, or with none its end.
type line struct {
	from *member
	*progress
}

func (c *churn) run(changes int) {
	for range founders {
		c.start()
	}
	c.settle()
	for total := 0; total < changes || c.members[0].number < founders; {
		c.burst()
		for c.settle(); len(c.members) < founders; c.settle() {
			c.start()
		}
		total = 0
		for n := range maps.Values(c.counts) {
			total += n
		}
	}
	for _, m := range c.members {
		c.signal(m, "leave", syscall.SIGTERM)
	}
	c.await(patience, "the end", func(line) bool { return len(c.members) == 0 })
	c.Logf("%d steps with %v", len(c.steps), c.counts)
}

func (c *churn) start() {
	m := &member{number: c.started}
	if c.seed%3 != 0 && c.started > 0 {
		m.host = c.random.IntN(hosts)
	}
	m.Cmd = exec.Command("ip", "netns", "exec", fmt.Sprint("host", m.host), os.Args[0])
	m.Env = append(os.Environ(), fmt.Sprint(seedVariable, "=", c.seed), fmt.Sprint("TUTTI_TOKEN=fault", c.seed), "TUTTI_ELASTIC=2",
		fmt.Sprintf("TUTTI_PORTS=%d-%d", c.port+1, c.port+portsEach-1), fmt.Sprint("TUTTI_TIMEOUT=", c.timeout), "TUTTI_LOG=info")
	if c.seed%3 == 2 {
		m.Env = append(m.Env, "TUTTI_TRANSPORT=tcp")
	}
	if c.started++; m.number < founders {
		m.Env = append(m.Env, fmt.Sprint("RANK=", m.number), fmt.Sprint("WORLD_SIZE=", founders), fmt.Sprint("TUTTI_ADDR=10.88.0.1:", c.port))
	} else {
		addrs := make([]string, hosts)
		for i, host := range c.random.Perm(hosts) {
			addrs[i] = fmt.Sprintf("10.88.0.%d:%d", host+1, c.port)
		}
		m.Env = append(m.Env, "TUTTI_JOIN="+strings.Join(addrs, ","))
		c.counts["join"]++
	}
	m.Stderr = &m.stderr
	stdout, err := m.StdoutPipe()
	if err == nil {
		err = m.Start()
	}
	if err != nil {
		c.Fatal(err)
	}
	c.members = append(c.members, m)
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		for decoder, more := json.NewDecoder(stdout), true; more; {
			l := line{m, new(progress)}
			if more = decoder.Decode(l.progress) == nil; !more {
				l.progress, _ = nil, m.Wait()
			}
			select {
			case c.lines <- l:
			case <-c.Context().Done():
			}
		}
	}()
	c.Cleanup(func() {
		_ = m.Process.Signal(syscall.SIGCONT)
		_ = m.Process.Signal(syscall.SIGQUIT) // for its stacks
		if <-ended; c.Failed() && slices.Contains(c.members, m) {
			c.Logf("process %d on host %d (%s): %s", m.number, m.host, m.fault, &m.stderr)
		}
	})
}

// burst has some newcomers come, and harms up to two processes, which leaves a quorum that has the state.
func (c *churn) burst() {
	for range c.random.IntN(min(3, founders+3-len(c.members))) {
		c.start()
	}
	var healed time.Time
	var frozen []*member
	for budget := 1 + c.random.IntN(2); budget > 0; budget-- {
		victim := c.pause(frozen != nil)
		if victim == nil || victim.fault != "" {
			whole := slices.DeleteFunc(slices.Clone(c.members), func(m *member) bool { return m.fault != "" })
			victim = whole[c.random.IntN(len(whole))*c.random.IntN(2)] // often the oldest, which leads
		}
		neighbours := slices.DeleteFunc(slices.Clone(c.members), func(m *member) bool { return m.host != victim.host })
		switch kind := c.random.IntN(8); {
		case kind < 2:
			c.signal(victim, "freeze", syscall.SIGSTOP)
			frozen = append(frozen, victim)
		case kind < 5 && c.seed%3 != 0 && len(neighbours) <= budget:
			length := 2 * c.timeout
			if err := c.filter(victim.host, fmt.Sprintf("%d-%d timeout %dms", c.port, c.port+portsEach-1, length.Milliseconds()), "drop"); err != nil {
				c.Fatal(err)
			}
			for _, m := range neighbours {
				m.fault = "cut"
			}
			c.counts["cut"]++
			healed, budget = time.Now().Add(length), budget-len(neighbours)+1
		case kind == 5 && victim.latest != nil:
			c.signal(victim, "leave", syscall.SIGTERM)
		default:
			c.signal(victim, "kill", syscall.SIGKILL)
		}
	}
	c.await(patience, "a step of those unharmed", func(line) bool { return c.together(func(m *member) bool { return m.fault == "" }) })
	for _, m := range frozen {
		_ = m.Process.Signal(syscall.SIGCONT)
	}
	c.await(time.Until(healed), "", func(line) bool { return false })
}

// pause waits until a moment at which a Shrink, a Grow or the sending of state may be under way. In the last case it
// returns who takes part.
func (c *churn) pause(afterFreeze bool) (sharing *member) {
	limit := time.Duration(c.random.Int64N(int64(40*time.Millisecond))) >> (2 * c.random.IntN(3))
	switch kind := c.random.IntN(3); {
	case kind == 0 && afterFreeze:
		limit += c.timeout * 83 / 100
	case kind == 0:
		c.await(200*time.Millisecond, "", func(l line) bool {
			if l.progress != nil && l.Sharing && c.random.IntN(2) == 0 {
				sharing = l.from
			}
			return sharing != nil
		})
		return sharing
	}
	c.await(limit, "", func(line) bool { return false })
	return nil
}

func (c *churn) signal(m *member, fault string, signal syscall.Signal) {
	m.fault = fault
	c.counts[fault]++
	if err := m.Process.Signal(signal); err != nil {
		c.Fatal(err)
	}
}

// settle waits until each process has ended, or takes steps. One that was harmed before it had entered may yet do so.
func (c *churn) settle() {
	c.await(patience, "a step of all", func(line) bool { return c.together(func(*member) bool { return true }) })
	for _, m := range c.members {
		m.fault = ""
	}
}

// together reports whether the latest steps of some processes had those and no others.
func (c *churn) together(among func(*member) bool) bool {
	var ids []int
	for _, m := range c.members {
		if among(m) && m.latest == nil {
			return false
		} else if among(m) {
			ids = append(ids, m.latest.ID)
		}
	}
	slices.Sort(ids)
	return !slices.ContainsFunc(c.members, func(m *member) bool { return among(m) && !slices.Equal(m.latest.IDs, ids) })
}

// await checks what the members say until done reports true, or for some time. If that passes while it waits for
// something, the test fails.
func (c *churn) await(limit time.Duration, what string, done func(line) bool) {
	for end := time.After(limit); ; {
		select {
		case l := <-c.lines:
			if c.check(l); done(l) {
				return
			}
		case <-end:
			if what != "" {
				c.Fatalf("after %d steps and %v, %s has not come", len(c.steps), c.counts, what)
			}
			return
		}
	}
}

func (c *churn) check(l line) {
	m := l.from
	switch {
	case l.progress == nil:
		if m.fault == "" || m.fault == "leave" && !m.ProcessState.Success() || m.ProcessState.ExitCode() > 1 {
			c.Fatalf("process %d has ended: %v", m.number, m.ProcessState)
		}
		c.members = slices.DeleteFunc(c.members, func(other *member) bool { return other == m })
		return
	case l.Sharing:
		return
	case m.latest != nil && (l.Step != m.latest.Step+1 || l.ID != m.latest.ID):
		c.Fatalf("process %d went from %+v to %+v", m.number, *m.latest, *l.progress)
	case l.Held > mostHeld:
		c.Fatalf("process %d holds %d descriptors and goroutines", m.number, l.Held)
	}
	m.latest = l.progress
	for int(l.Step) > len(c.steps) { // a newcomer's line has overtaken those of the step before
		c.await(patience, "an earlier step", func(line) bool { return true })
	}
	if int(l.Step) == len(c.steps) {
		sum := make([]uint32, len(c.model.Weights))
		for _, id := range l.IDs {
			c.model.addGradient(sum, id)
		}
		c.steps = append(c.steps, progress{IDs: l.IDs, Checksum: c.model.update(sum)})
	}
	if want := c.steps[l.Step]; l.Checksum != want.Checksum || !slices.Equal(l.IDs, want.IDs) {
		c.Fatalf("process %d has %+v, where the model has %+v", m.number, *l.progress, want)
	}
}
