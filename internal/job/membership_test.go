package job

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/job/consensus"
	"github.com/tutti/tutti/internal/machine"
	"github.com/tutti/tutti/internal/testenv"
)

func onThisHost(n int) []int { return slices.Repeat([]int{here}, n) }

func TestAKilledRankIsNamedBeforeThoseThatFollowIt(t *testing.T) {
	t.Parallel()
	for _, transport := range []string{"shm", "tcp"} {
		ranks := startJob(t, onThisHost(8), "TUTTI_ADDR="+reserve(t), "TUTTI_TRANSPORT="+transport)
		ranks[3].signal(syscall.SIGKILL) // no neighbour of rank 0
		ranks[4].expect(t, "3 exited")
		ranks[4].do("exit")
		for _, rank := range []int{0, 1, 2, 5, 6, 7} {
			ranks[rank].expect(t, "3 exited", "4 exited")
			ranks[rank].do("agree 1")
		}
		ranks[7].expect(t, "agreed: [0 1 2 5 6 7] <nil>")
	}
}

func TestAFrozenRankIsExcludedAndExcludesNobody(t *testing.T) {
	t.Parallel()
	ranks := startJob(t, onThisHost(4), "TUTTI_ADDR="+reserve(t), "TUTTI_TIMEOUT=3s", "TUTTI_TRANSPORT=tcp")
	ranks[0].signal(syscall.SIGSTOP)
	for _, p := range ranks[1:] {
		p.do("agree 1")
	}
	for _, p := range ranks[1:] {
		got := []string{p.next(t), p.next(t)}
		if slices.Sort(got); !slices.Equal(got, []string{"0 gave no sign of life for 3s", "agreed: [1 2 3] <nil>"}) {
			t.Fatalf("a survivor printed %q", got)
		}
	}
	ranks[0].signal(syscall.SIGCONT)
	ranks[0].expect(t, "0 gave no sign of life for 3s")
	ranks[0].do("broadcast")
	ranks[0].do("agree 1")
	ranks[0].expectLine(t, "the other ranks have excluded this one")
	ranks[1].do("broadcast")
	ranks[2].expect(t, "1 says hello")
	ranks[3].expect(t, "1 says hello")
}

func TestBusyAndPausedRanksAreNotGone(t *testing.T) {
	t.Parallel()
	busy := startJob(t, onThisHost(2), "TUTTI_ADDR="+reserve(t), "TUTTI_TIMEOUT=3s", "GOMAXPROCS=1")
	together := startJob(t, onThisHost(2), "TUTTI_ADDR="+reserve(t), "TUTTI_TIMEOUT=3s")
	debugged := startJob(t, onThisHost(2), "TUTTI_ADDR="+reserve(t), "TUTTI_TIMEOUT=off")
	busy[1].do("spin 16")
	stopped := []*process{together[0], together[1], debugged[1]} // as Ctrl-Z and a debugger do
	for _, p := range stopped {
		p.signal(syscall.SIGSTOP)
	}
	time.Sleep(3500 * time.Millisecond) // longer than the timeout
	for _, p := range stopped {
		p.signal(syscall.SIGCONT)
	}
	for _, ranks := range [][]*process{busy, together, debugged} {
		ranks[1].do("broadcast")
		ranks[0].expect(t, "1 says hello")
		ranks[0].do("broadcast")
		ranks[1].expect(t, "0 says hello")
	}
}

func TestAStarvedRankIsNotGone(t *testing.T) {
	testenv.Root(t) // to give it its priority back
	t.Parallel()
	ranks := startJob(t, onThisHost(2), "TUTTI_ADDR="+reserve(t), "TUTTI_TIMEOUT=1s")
	// Rank 1 gets a few thousandths of one processor, in slices that are seconds apart.
	hog := exec.CommandContext(t.Context(), "sh", "-c", "while :; do :; done")
	if err := hog.Start(); err != nil {
		t.Fatal(err)
	}
	defer hog.Wait()
	defer hog.Process.Kill()
	cpu := fmt.Sprint(machine.Describe().CPUs[0])
	shell(t, fmt.Sprintf("taskset -pc %s %d; taskset -apc %[1]s %[3]d; chrt -a --idle -p 0 %[3]d", cpu, hog.Process.Pid, ranks[1].cmd.Process.Pid))
	ranks[1].do("spin 4")
	time.Sleep(3 * time.Second)
	shell(t, fmt.Sprint("chrt -a --other -p 0 ", ranks[1].cmd.Process.Pid))
	ranks[0].do("broadcast")
	ranks[1].expect(t, "0 says hello")
}

func TestASlowReaderIsNotGone(t *testing.T) {
	t.Parallel()
	cfg := testConfig("tcp")
	cfg.Timeout = 3 * time.Second
	jobs, recorders := local(t, 2, cfg)
	conn, err := jobs[0].Dial(testContext(t), 1)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	raw, _ := conn.(*net.TCPConn).SyscallConn()
	raw.Control(func(fd uintptr) { jobs[0].WatchSocket(1, int(fd)) })
	defer jobs[0].UnwatchSocket(1)

	// Nobody reads the echo, so the peer soon stops reading too.
	conn.SetWriteDeadline(time.Now().Add(cfg.Timeout + time.Second))
	for chunk := make([]byte, 1<<20); err == nil; {
		_, err = conn.Write(chunk)
	}
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("a full socket failed: %v", err)
	}
	jobs[1].Send(0, []byte("hello"))
	recorders[0].expect(t, "1 says hello")
}

func TestABrokenLinkExcludesOneEnd(t *testing.T) {
	t.Parallel()
	jobs, recorders := local(t, 3, testConfig())
	jobs[1].Broken(2, errors.New("lost its link"))
	jobs[2].Broken(1, errors.New("lost its link"))
	for _, r := range recorders {
		r.expect(t, "2 lost its link")
	}
	if _, err := jobs[2].Dial(testContext(t), 0); err == nil {
		t.Error("an excluded rank could dial")
	}
	jobs[1].Broken(0, errors.New("lost its link"))
	jobs[0].Close()
	recorders[1].expect(t, "0 left the job") // the better reason
}

func TestSurvivorsStayConnected(t *testing.T) {
	t.Parallel()
	jobs, recorders := local(t, 16, testConfig("tcp"))
	for rank, j := range jobs {
		if rank != 0 && rank != 5 { // which are no neighbours
			crash(j)
		}
	}
	for _, rank := range []int{0, 5} {
		for range 14 {
			recorders[rank].expectLine(t, "exited")
		}
	}
	jobs[5].Broadcast([]byte("hello"))
	recorders[0].expect(t, "5 says hello")
}

func TestRanksThatLeaveTogetherHaveNotExited(t *testing.T) {
	t.Parallel()
	jobs, recorders := local(t, 12, testConfig())
	closeAll(jobs[1:])
	for range 11 {
		recorders[0].expectLine(t, "left the job")
	}
}

func agreeOn(t *testing.T, id uint64, ranks []int, callers []*Job, want ...int) {
	t.Helper()
	each(callers, func(j *Job) {
		if got, err := j.Agree(testContext(t), "Subset", id, ranks, 0); err != nil || !slices.Equal(got.Survivors, want) {
			t.Errorf("rank %d got %v, %v; want %v", j.Rank(), got, err, want)
		}
	})
}

func TestAgreeWaitsForALateRankAndLeavesOutOneThatDies(t *testing.T) {
	log := &joining{recorder: recorder{make(chan string, 4096)}}
	cfg := testConfig()
	cfg.Log, cfg.firstWaitLog = slog.New(slog.NewTextHandler(log, nil)), 10*time.Millisecond
	jobs, _ := local(t, 6, cfg)
	order := []int{5, 4, 3, 2, 1} // and rank 0 has no part in it
	crash(jobs[5])
	done := make(chan struct{})
	go func() {
		defer close(done)
		agreeOn(t, 7, order, jobs[3:5], 4, 3, 1)
	}()
	for !strings.Contains(log.next(t), "Subset is waiting for ranks 2, 1") {
	}
	crash(jobs[2])
	agreeOn(t, 7, order, jobs[1:2], 4, 3, 1)
	<-done
}

func TestAgreeGoesOnAfterItsContext(t *testing.T) {
	jobs, _ := local(t, 2, testConfig())
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := jobs[0].Agree(ended, "Shrink", 1, upTo(2), 0)
	requireParts(t, err, "gave up waiting for rank 1")
	agreeOn(t, 1, upTo(2), jobs[1:], 0, 1)
	agreeOn(t, 1, upTo(2), jobs[:1], 0, 1)
}

func TestAgreeNeedsAQuorum(t *testing.T) {
	jobs, _ := local(t, 4, testConfig())
	jobs[1].mu.Lock()
	jobs[1].exclude(0, "is cut off")
	jobs[1].exclude(3, "is cut off")
	jobs[1].mu.Unlock()
	agreeOn(t, 1, []int{1, 0, 2, 3}, jobs[1:3], 1, 2) // half, with the first
	each(jobs[1:3], func(j *Job) {
		_, err := j.Agree(testContext(t), "Shrink", 2, upTo(4), 0)
		if e, ok := errors.AsType[*consensus.QuorumError](err); !ok || e.Live != 2 || e.Lost != 2 {
			t.Errorf("half of the ranks, without the first, got %v", err)
		}
	})
}

func TestAgreeAmongManyAndOften(t *testing.T) {
	jobs, _ := local(t, 40, testConfig())
	for _, j := range jobs[:20] {
		crash(j)
	}
	agreeOn(t, 0, upTo(40), jobs[20:], upTo(40)[20:]...)
	for id := range uint64(256) {
		agreeOn(t, id+1, []int{38, 39}, jobs[38:], 38, 39)
	}
	for _, j := range jobs[20:] {
		expectAgreements(t, j, 0)
	}
}

// expectAgreements waits until j remembers n agreements.
func expectAgreements(t *testing.T, j *Job, n int) {
	t.Helper()
	for ctx := testContext(t); ; time.Sleep(time.Millisecond) {
		j.mu.Lock()
		got := len(j.agreements)
		j.mu.Unlock()
		if got == n {
			return
		}
		if ctx.Err() != nil {
			t.Fatalf("rank %d remembers %d agreements, want %d", j.Rank(), got, n)
		}
	}
}

// startAgreeing begins an agreement, and does not wait for it.
func startAgreeing(j *Job, id uint64, ranks []int) {
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	j.Agree(ended, "Subset", id, ranks, 0)
}

func TestALateRankFindsAllItsAgreementsPending(t *testing.T) {
	const pending = 300
	jobs, _ := local(t, 3, testConfig())
	for id := range uint64(pending) {
		startAgreeing(jobs[1], id, []int{0, 1})
		startAgreeing(jobs[2], pending+id, []int{0, 2})
	}
	expectAgreements(t, jobs[0], 2*pending)
	crash(jobs[2])
	expectAgreements(t, jobs[0], pending)
	for _, j := range jobs[:2] { // rank 1 picks its decisions up long after they fell
		for id := range uint64(pending) {
			agreeOn(t, id, []int{0, 1}, []*Job{j}, 0, 1)
		}
	}
	expectAgreements(t, jobs[0], 0)
	expectAgreements(t, jobs[1], 0)
}

func TestAStragglerGetsADecisionThatFellLongAgo(t *testing.T) {
	jobs, _ := local(t, 4, testConfig())
	// The test decides for rank 0, which tells only rank 1, hears nothing more, and dies much later.
	startAgreeing(jobs[1], 0, upTo(3))
	startAgreeing(jobs[2], 0, upTo(3))
	jobs[0].mu.Lock()
	jobs[0].sendConsensus(1, 0, consensus.Message{Kind: consensus.Decided, Proposal: consensus.Proposal{Ballot: 1, Members: consensus.Set{0b111}}})
	jobs[0].excluded = errors.New("is deaf")
	jobs[0].mu.Unlock()
	agreeOn(t, 0, upTo(3), jobs[1:2], 0, 1, 2)
	for id := range uint64(300) {
		agreeOn(t, id+1, []int{1, 3}, []*Job{jobs[1], jobs[3]}, 1, 3)
	}
	if _, awaited := jobs[2].Agreeing(0); !slices.Equal(awaited, []int{0}) {
		t.Fatalf("the straggler waits for %v", awaited)
	}
	expectAgreements(t, jobs[1], 1)
	crash(jobs[0])
	agreeOn(t, 0, upTo(3), jobs[2:3], 0, 1, 2)
	for _, j := range jobs[1:] {
		expectAgreements(t, j, 0)
	}
}
