package job

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"slices"
	"sync"
	"testing"
	"time"
)

// patience is how long a test waits for what must happen.
const patience = 30 * time.Second

func testContext(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

func testConfig(transports ...string) Config {
	return Config{Timeout: patience, Transports: transports, Log: slog.New(slog.DiscardHandler)}
}

// A recorder is a Handler that writes down what it is told, and echoes on data connections.
type recorder struct{ events chan string }

func record(j *Job) *recorder {
	r := &recorder{make(chan string, 4096)}
	j.Start(r)
	return r
}

func (r *recorder) Accept(rank int, conn net.Conn) {
	defer conn.Close()
	conn.Write([]byte{byte(rank)})
	io.Copy(conn, conn)
}

func (r *recorder) Message(from int, msg []byte) { r.events <- fmt.Sprintf("%d says %s", from, msg) }
func (r *recorder) Gone(rank int, cause error)   { r.events <- fmt.Sprintf("%d %v", rank, cause) }

func (r *recorder) next(t *testing.T) string {
	t.Helper()
	select {
	case event := <-r.events:
		return event
	case <-time.After(patience):
		t.Fatal("the handler was not called")
		return ""
	}
}

func (r *recorder) expect(t *testing.T, events ...string) {
	t.Helper()
	for _, want := range events {
		if got := r.next(t); got != want {
			t.Fatalf("the handler got %.80q, want %.80q", got, want)
		}
	}
}

func each(jobs []*Job, fn func(*Job)) {
	var running sync.WaitGroup
	for _, j := range jobs {
		running.Go(func() { fn(j) })
	}
	running.Wait()
}

func closeAll(jobs []*Job) { each(jobs, func(j *Job) { j.Close() }) }

func local(t *testing.T, n int, cfg Config) ([]*Job, []*recorder) {
	t.Helper()
	jobs, err := Local(testContext(t), n, cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { closeAll(jobs) })
	recorders := make([]*recorder, n)
	for rank, j := range jobs {
		recorders[rank] = record(j)
	}
	return jobs, recorders
}

// crash closes j's sockets without a close message.
func crash(j *Job) {
	j.mu.Lock()
	j.leaving, j.closed = true, true
	for _, p := range j.peers {
		p.stopDialing(errClosed)
	}
	j.mu.Unlock()
	j.stop()
	for _, listener := range j.listeners {
		listener.Close()
	}
}

// overEachSocket runs test on Unix sockets, TCP and TLS.
func overEachSocket(t *testing.T, test func(t *testing.T, cfg Config, socket string)) {
	secure := testConfig("tcp")
	secure.TLS = true
	for socket, cfg := range map[string]Config{"*net.UnixConn": testConfig(), "*net.TCPConn": testConfig("tcp"), "*tls.Conn": secure} {
		if abstractSockets || cfg.Transports != nil {
			t.Run(socket[5:], func(t *testing.T) { t.Parallel(); test(t, cfg, socket) })
		}
	}
}

func TestDial(t *testing.T) {
	overEachSocket(t, func(t *testing.T, cfg Config, socket string) {
		jobs, _ := local(t, 4, cfg)
		conn, err := jobs[3].Dial(testContext(t), 1)
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		conn.Write([]byte("hello"))
		got := make([]byte, 6)
		if _, err := io.ReadFull(conn, got); err != nil || string(got) != "\x03hello" {
			t.Errorf("read %q, %v", got, err)
		}
		if got := fmt.Sprintf("%T", conn); got != socket {
			t.Errorf("the connection is a %s, want %s", got, socket)
		}
	})
}

func TestMessagesComeInOrderBeforeTheClose(t *testing.T) {
	overEachSocket(t, func(t *testing.T, cfg Config, _ string) {
		jobs, recorders := local(t, 8, cfg)
		var want []string
		for i := range 40 { // more than a socket holds, to a rank that is no neighbour
			msg := slices.Repeat([]byte{'A' + byte(i)}, MaxMessage)
			jobs[0].Send(3, msg)
			want = append(want, "0 says "+string(msg))
		}
		recorders[3].expect(t, want...)
		jobs[0].Send(3, []byte("bye"))
		jobs[0].Close()
		recorders[3].expect(t, "0 says bye", "0 left the job")
		recorders[5].expect(t, "0 left the job")
	})
}

func TestBroadcastReachesAllOnceBeforeTheExit(t *testing.T) {
	overEachSocket(t, func(t *testing.T, cfg Config, _ string) {
		jobs, recorders := local(t, 13, cfg)
		jobs[4].Broadcast([]byte("one"))
		jobs[4].Broadcast([]byte("two"))
		crash(jobs[4])
		for rank, r := range recorders {
			if rank != 4 {
				r.expect(t, "4 says one", "4 says two", "4 exited")
			}
		}
		if _, err := jobs[0].Dial(testContext(t), 4); !errors.Is(err, ErrExited) {
			t.Errorf("Dial of a rank that exited: %v", err)
		}
	})
}

func TestManyRanks(t *testing.T) {
	n := 256
	if testing.Short() {
		n = 40
	}
	cfg := testConfig("tcp")
	cfg.Metadata = []byte("data")
	jobs, _ := local(t, n, cfg)
	for _, j := range jobs {
		if m := j.Member(n - 1); m.Node != n-1 || string(m.Metadata) != "data" || m.Host != hostname() {
			t.Fatalf("rank %d knows the last rank as %+v", j.Rank(), m)
		}
		j.mu.Lock()
		if len(j.peers) > 16 {
			t.Errorf("rank %d of %d has %d peers", j.Rank(), n, len(j.peers))
		}
		j.mu.Unlock()
	}
}

func BenchmarkJoinAndClose(b *testing.B) {
	for _, transport := range []string{"shm", "tcp"} {
		for _, n := range []int{2, 8, 256} {
			b.Run(fmt.Sprintf("%s/%d", transport, n), func(b *testing.B) {
				for b.Loop() {
					jobs, err := Local(b.Context(), n, testConfig(transport))
					if err != nil {
						b.Fatal(err)
					}
					closeAll(jobs)
				}
			})
		}
	}
}
