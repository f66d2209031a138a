//go:build linux && !tutti_static

package remotegpu_test

import (
	"io"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/remotegpu"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
	"github.com/tutti/tutti/internal/remotegpu/remotetest"
	"github.com/tutti/tutti/internal/remotegpu/server"
)

const mib, illegalAddress = 1 << 20, 700

func TestQuotaIsThatOfAWholeJob(t *testing.T) {
	s := remotetest.Serve(t, server.Config{Quota: 10 * mib})
	a, b, other := dial(t, s.Config, "job"), dial(t, s.Config, "job"), dial(t, s.Config, "other")
	p := a.alloc(6 * mib)
	refused(t, second(b.Alloc(4*mib+1)), protocol.OutOfMemory, "its quota on the GPU server is 10485760")
	refused(t, second(b.Load(make([]byte, 5*mib))), protocol.OutOfMemory, "quota")
	if free, total, err := b.Memory(); err != nil || free != 4*mib || total != 10*mib {
		t.Errorf("%d of %d bytes are free (%v)", free, total, err)
	}
	b.alloc(4 * mib)
	other.alloc(10 * mib)

	release := a.holdUp(0) // so that Free is put off
	a.must(a.Free(p))
	time.AfterFunc(20*time.Millisecond, release)
	a.alloc(6 * mib)
}

func TestJobLimit(t *testing.T) {
	s := remotetest.Serve(t, server.Config{MaxJobs: 1})
	a, b := dial(t, s.Config, "job"), dial(t, s.Config, "job")
	s.Config.Job = "other"
	refused(t, second(remotegpu.Dial(s.Config)), protocol.Unavailable, "as many jobs as it takes (1)")
	a.client.Close()
	b.client.Close()
	s.Await(t, "the job's end", func(s server.Status) bool { return len(s.Jobs) == 0 })
	dial(t, s.Config, "other").alloc(1)
}

func TestOnlyHoldersOfTheTokenGetIn(t *testing.T) {
	plain, encrypted := serve(t), remotetest.Serve(t, server.Config{TLS: true})
	wrong, eager, careless := plain.Config, plain.Config, encrypted.Config
	wrong.Token, eager.TLS, careless.TLS = "another", true, false
	for mention, config := range map[string]remotegpu.Config{"TUTTI_GPU_TOKEN": wrong, "start it with --tls": eager, "TUTTI_TLS=1": careless} {
		refused(t, second(remotegpu.Dial(config)), protocol.Unavailable, mention)
		refused(t, second(remotegpu.Status(config)), protocol.Unavailable, mention)
	}
	plain.Close()
	refused(t, second(remotegpu.Dial(plain.Config)), protocol.Unavailable, "see that tutti gpu serve runs there")
}

func TestAllIsFreedWhenAClientGoes(t *testing.T) {
	s := serve(t)
	leaves, stays := dial(t, s.Config, "job"), dial(t, s.Config, "job")
	flag, await := stays.alloc(512), stays.kernel("await")
	before := s.Await(t, "the module", func(s server.Status) bool { return s.Jobs[0].Memory > 512 }).Jobs[0]

	p, advance := leaves.alloc(4*mib), leaves.kernel("advance")
	defer leaves.holdUp(0)()
	leaves.launch(0, advance, p, 1)
	leaves.must(leaves.Record(leaves.event(true), 0), leaves.DownloadAsync(0, make([]byte, mib), p))
	s.Await(t, "the allocation", func(s server.Status) bool { return s.Jobs[0].Memory > 4*mib })
	leaves.client.Close()
	s.Await(t, "its memory", func(s server.Status) bool { return s.Jobs[0].Clients == 1 && s.Jobs[0].Memory == before.Memory })

	stuck := dial(t, s.Config, "job")
	spare := stuck.alloc(8)
	stays.launch(0, await, flag) // nothing but the worker's end stops it
	s.Await(t, "the launch", func(s server.Status) bool { return s.Jobs[0].Kernels == 1 })
	stuck.must(stuck.Free(spare)) // the driver waits for that kernel
	time.Sleep(20 * time.Millisecond)
	stuck.client.Close()
	stays.client.Close()
	s.Await(t, "the worker's end", func(s server.Status) bool { return len(s.Jobs) == 0 && syscall.Kill(before.Pid, 0) == syscall.ESRCH })
}

type cuts struct{ toServer, toClient, frozen atomic.Bool }

// cable relays connections to a server. In a direction that is cut, it drops all and closes nothing.
// Once frozen, it reads no more. It returns the settings of a client that connects through it, with a short timeout.
func cable(t *testing.T, config remotegpu.Config) (_ remotegpu.Config, cut *cuts) {
	to := config.Addr
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	cut = new(cuts)
	forward := func(to io.Writer, from net.Conn, dropping *atomic.Bool) {
		defer from.Close()
		b := make([]byte, 64<<10)
		for n, err := from.Read(b); err == nil; n, err = from.Read(b) {
			if cut.frozen.Load() {
				<-t.Context().Done()
			} else if !dropping.Load() {
				to.Write(b[:n])
			}
		}
	}
	go func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			if far, err := net.Dial("tcp", to); err == nil {
				go forward(near, far, &cut.toClient)
				go forward(far, near, &cut.toServer)
			}
		}
	}()
	config.Addr, config.Timeout = listener.Addr().String(), 3*time.Second
	return config, cut
}

func TestBothEndsNoticeACutCable(t *testing.T) {
	t.Parallel()
	s := serve(t)
	config, cut := cable(t, s.Config)
	u := dial(t, config, "job")
	p := u.alloc(8)
	time.Sleep(config.Timeout + time.Second/2) // to be idle is not to be silent
	u.expect(0, p, word(0))
	cut.toClient.Store(true)
	cut.toServer.Store(true)
	refused(t, u.Upload(0, p, word(1)), protocol.Unavailable, "lost the GPU server at "+config.Addr+": no sign of life for 3s")
	refused(t, second(u.Alloc(1)), protocol.Unavailable, "no sign of life")
	s.Await(t, "the job's end", func(s server.Status) bool { return len(s.Jobs) == 0 })
}

func TestServerThatStopsEndsItsClientsWaits(t *testing.T) {
	s := serve(t)
	u := dial(t, s.Config, "job")
	u.launch(0, u.kernel("await"), u.alloc(8))
	time.AfterFunc(20*time.Millisecond, s.Close)
	refused(t, u.Sync(0), protocol.Unavailable, "lost the GPU server")
}

func TestFaultEndsOnlyItsJob(t *testing.T) {
	s := serve(t)
	faulty, peer, other := dial(t, s.Config, "job"), dial(t, s.Config, "job"), dial(t, s.Config, "other")
	theirs, p, advance := peer.alloc(8), other.alloc(8), other.kernel("advance")
	other.launch(0, advance, p, 1)
	faulty.launch(0, faulty.kernel("advance"), 0x1000, 1)
	refused(t, faulty.Sync(0), illegalAddress, "illegal memory access")
	refused(t, second(faulty.Alloc(1)), illegalAddress, "illegal memory access")
	refused(t, peer.Upload(0, theirs, word(1)), illegalAddress, "illegal memory access")
	other.launch(0, advance, p, 1)
	other.expect(0, p, word(14))
	s.Await(t, "the fault", func(s server.Status) bool {
		return strings.Contains(s.Jobs[0].Fault, "illegal memory access") && s.Jobs[1].Fault == ""
	})
}

func TestNoJobReachesAnothersMemory(t *testing.T) {
	s := serve(t)
	owner, other := dial(t, s.Config, "job"), dial(t, s.Config, "other")
	const n = 64 * mib
	p := owner.alloc(n) + n - 8
	owner.must(owner.Upload(0, p, word(5)))
	refused(t, other.Download(0, word(0), p), protocol.InvalidValue, "not GPU memory")
	other.launch(0, other.kernel("advance"), p, 1)
	_ = other.Sync(0) // the address may or may not be one of its own worker's
	owner.expect(0, p, word(5))

	owner.must(owner.Fill(0, p+8-n, 0xFF, n), owner.Sync(0))
	owner.client.Close()
	s.Await(t, "the owner's end", func(s server.Status) bool { return len(s.Jobs) == 1 })
	heir := dial(t, s.Config, "heir")
	heir.expect(0, heir.alloc(n), make([]byte, n))
}

// A crash stops the goroutine that reads the worker's standard error, and then writes every stack there.
func TestCrashedWorkerGoesAway(t *testing.T) {
	log, err := os.Create(t.TempDir() + "/log")
	if err != nil {
		t.Fatal(err)
	}
	defer log.Close()
	defer func(own *os.File) { os.Stderr = own }(os.Stderr)
	os.Stderr = log
	s := serve(t)
	for range 2 { // for more stacks than any pipe holds
		u := dial(t, s.Config, "job")
		for range 1000 {
			u.stream()
		}
		u.alloc(8)
	}
	pid := s.Await(t, "the job", func(s server.Status) bool { return len(s.Jobs) == 1 }).Jobs[0].Pid
	syscall.Kill(pid, syscall.SIGABRT)
	s.Await(t, "the worker's end", func(s server.Status) bool { return len(s.Jobs) == 0 && syscall.Kill(pid, 0) == syscall.ESRCH })
	if dump, _ := os.ReadFile(log.Name()); strings.Count(string(dump), "(*stream).watch(") < 2000 {
		t.Errorf("the server's log has only %d bytes of the stacks", len(dump))
	}
}
